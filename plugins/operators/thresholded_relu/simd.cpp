// ThresholdedRelu and its gradient over a range of elements.
#include "cpu/vector.h"
#include "operators/thresholded_relu/call.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {

OPGRAFT_INLINE Floats select(const float* x, const float* kept, float threshold, float value) {
  return load<Floats>(x) > threshold ? load<Floats>(kept) : splat<Floats>(value);
}

OPGRAFT_INLINE Doubles select(const double* x, const double* kept, double threshold, double value) {
  return load<Doubles>(x) > threshold ? load<Doubles>(kept) : splat<Doubles>(value);
}

// 16-bit floats are compared as integers: sign and magnitude order as the values do, NaN apart.
template <typename Half>
OPGRAFT_INLINE Shorts select(const Half* x, const Half* kept, Half threshold, Half value) {
  const Shorts bits = load<Shorts>(x), limit_bits = splat<Shorts>(load<int16_t>(&threshold));
  const Shorts magnitude = bits & 0x7fff, limit_magnitude = limit_bits & 0x7fff;
  const Shorts limit = limit_bits < 0 ? -limit_magnitude : limit_magnitude;
  const Shorts negative_or_nan = (bits < 0) | (magnitude > int16_t{Half::kInfinity});
  const Shorts rank = negative_or_nan ? -magnitude : magnitude;
  return rank > limit ? load<Shorts>(kept) : splat<Shorts>(load<int16_t>(&value));
}

template <bool kStream, typename T>
void select_range(const T* x, const T* kept, T* out, int64_t count, T threshold, T value) {
  constexpr int64_t kStep = kVectorBytes / sizeof(T);
  const auto select_one = [&](int64_t i) {
    out[i] = widen(x[i]) > widen(threshold) ? kept[i] : value;
  };
  const int64_t head = elements_to_alignment(out, kVectorBytes, count);
  int64_t i = 0;
  for (; i < head; ++i) select_one(i);
#pragma GCC unroll 4
  for (; i <= count - kStep; i += kStep) {
    if constexpr (kStream) {
      prefetch_next_page(x + i);
      if (kept != x) prefetch_next_page(kept + i);
    }
    store<kStream>(out + i, select(x + i, kept + i, threshold, value));
  }
  for (; i < count; ++i) select_one(i);
  if (kStream) finish_streaming();
}

inline void thresholded_relu(const ThresholdedReluCall& call, int64_t begin, int64_t end,
                             bool stream) {
  visit_float_type(call.type, [&](auto element) {
    using T = decltype(element);
    (stream ? select_range<true, T>
            : select_range<false, T>)(static_cast<const T*>(call.x) + begin,
                                      static_cast<const T*>(call.kept) + begin,
                                      static_cast<T*>(call.out) + begin, end - begin,
                                      round_to<T>(call.threshold), round_to<T>(call.value));
  });
}

}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
void thresholded_relu_range(const ThresholdedReluCall& call, int64_t begin, int64_t end,
                            bool stream) {
  OPGRAFT_LEVEL::thresholded_relu(call, begin, end, stream);
}

template void thresholded_relu_range<Level::OPGRAFT_LEVEL>(const ThresholdedReluCall&, int64_t,
                                                           int64_t, bool);

}  // namespace opgraft::cpu
