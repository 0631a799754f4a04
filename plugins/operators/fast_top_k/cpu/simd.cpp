#include "operators/fast_top_k/cpu/simd.h"

#include "cpu/vector.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {
namespace {

// Takes `kRows` entries at once, so that each load of the best values serves several.
template <int kRows>
OPGRAFT_INLINE void improve(const float* x, int32_t first, int64_t step, int columns, float* best,
                            int32_t* places) {
  const auto take = [&](int at, int count) __attribute__((always_inline)) {
    Floats value = load<Floats>(best + at);
    Ints place = load<Ints>(places + at);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats other = load_first(x + (first + row) * step + at, count);
      place = other > value ? splat<Ints>(first + row) : place;
      value = other > value ? other : value;
    }
    store(best + at, value);
    store(places + at, place);
  };
  int at = 0;
  for (; at + kLanes <= columns; at += kLanes) take(at, kLanes);
  if (at < columns) take(at, columns - at);
}

}  // namespace
}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
void best_of_columns(const float* x, int32_t length, int64_t step, int columns, int32_t* places) {
  using namespace OPGRAFT_LEVEL;
  constexpr int kRows = 4;
  float best[kMostColumns];
  for (int at = 0; at < columns; at += kLanes) {
    store(best + at, splat<Floats>(-INFINITY));
    store(places + at, splat<Ints>(-1));
  }
  int32_t row = 0;
  for (; row + kRows <= length; row += kRows) improve<kRows>(x, row, step, columns, best, places);
  for (; row < length; ++row) improve<1>(x, row, step, columns, best, places);
}

template <Level>
int32_t best_of_row(const float* x, int32_t length) {
  using namespace OPGRAFT_LEVEL;
  const int32_t whole = length / kLanes * kLanes;
  Floats lanes = splat<Floats>(-INFINITY);
  for (int32_t at = 0; at < whole; at += kLanes) {
    const Floats other = load<Floats>(x + at);
    lanes = other > lanes ? other : lanes;
  }
  float best = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) best = lanes[lane] > best ? lanes[lane] : best;
  for (int32_t at = whole; at < length; ++at) best = x[at] > best ? x[at] : best;
  if (best == -INFINITY) return -1;
  int32_t at = 0;
  for (; at < whole; at += kLanes) {
    const uint32_t found = true_lanes(load<Floats>(x + at) == best);
    if (found) return at + __builtin_ctz(found);
  }
  while (x[at] != best) ++at;
  return at;
}

template void best_of_columns<Level::OPGRAFT_LEVEL>(const float*, int32_t, int64_t, int, int32_t*);
template int32_t best_of_row<Level::OPGRAFT_LEVEL>(const float*, int32_t);

}  // namespace opgraft::cpu
