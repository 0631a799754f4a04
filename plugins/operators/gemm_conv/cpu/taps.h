// Collects what one tap reads for a job's pixels, where the input does not hold it side by side.
#pragma once

#include "cpu/vector.h"
#include "operators/gemm_conv/cpu/job.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {

OPGRAFT_INLINE Floats load_every_second(const float* from) {
  const Floats low = load<Floats>(from), high = load<Floats>(from + kLanes);
  Floats even{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) even[i] = 2 * i < kLanes ? low[2 * i] : high[2 * i - kLanes];
  return even;
}

// Writes whole vectors, and reads nothing from `limit` on.
OPGRAFT_INLINE void copy_strided(const float* from, const float* limit, int64_t stride,
                                 int64_t count, float* to) {
  int64_t x = 0;
  for (; x < count && (x + kLanes) * stride <= limit - from; x += kLanes) {
    store(to + x, stride == 1 ? load<Floats>(from + x) : load_every_second(from + 2 * x));
  }
  for (; x < count; ++x) to[x] = from[x * stride];
}

OPGRAFT_INLINE void write_zeros(float* to, int64_t count) {
  for (int64_t x = 0; x < count; x += kLanes) store(to + x, Floats{});
}

// The first output that reads the input at `position` or later, with this place of the kernel.
OPGRAFT_INLINE int64_t first_output_from(const ConvAxis& axis, int64_t place, int64_t position) {
  return (position + axis.pad - place + axis.stride - 1) >> (axis.stride - 1);
}

class TapReader {
 public:
  // `line` has room for the job's pixels and one more vector.
  TapReader(const GemmConvCall& call, const ConvJob& job, float* line)
      : down_(call.down),
        across_(call.across),
        plane_(down_.size * across_.size),
        image_(call.x + job.image * call.in_channels * plane_),
        limit_(call.x + call.batch * call.in_channels * plane_),
        first_pixel_(job.first_pixel),
        pixels_(job.pixels),
        top_(first_pixel_ / across_.out_size),
        left_(first_pixel_ % across_.out_size),
        line_(line) {}

  // Returns the first tap's values, and those of the next tap in each later call.
  OPGRAFT_INLINE const float* next() {
    const float* const values = in_place() ? stay() : collect();
    if (++column_ == across_.kernel) column_ = 0, ++row_;
    if (row_ == down_.kernel) row_ = 0, image_ += plane_;
    return values;
  }

 private:
  // The hardware cannot follow so many short rows, so those of a later channel are asked for.
  static constexpr int kChannelsAhead = 4;

  OPGRAFT_INLINE void prefetch(const float* from, int64_t count) const {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + kChannelsAhead * plane_ * 4;
    for (size_t at = 0; at < count * sizeof(float) + kCacheLine - 4; at += kCacheLine) {
      prefetch_far(ahead + at);
    }
  }

  OPGRAFT_INLINE bool in_place() const {
    const auto unchanged = [](const ConvAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.out_size == axis.size;
    };
    return unchanged(down_) && unchanged(across_);
  }

  OPGRAFT_INLINE const float* stay() const {
    prefetch(image_ + first_pixel_, pixels_);
    return image_ + first_pixel_;
  }

  // Each part may spill into the next, which then overwrites it.
  OPGRAFT_INLINE const float* collect() const {
    const int64_t inside = first_output_from(across_, column_, 0);
    const int64_t outside = first_output_from(across_, column_, across_.size);
    int64_t y = top_ * down_.stride + row_ - down_.pad, left = left_;
    for (int64_t done = 0; done < pixels_; y += down_.stride, left = 0) {
      const int64_t right = smaller(across_.out_size, left + pixels_ - done);
      const int64_t begin = y >= 0 && y < down_.size ? clamped(inside, left, right) : right;
      const int64_t end = clamped(outside, begin, right);
      write_zeros(line_ + done, begin - left);
      if (begin < end) {
        const float* const from =
            image_ + (y * across_.size + begin * across_.stride + column_ - across_.pad);
        if (column_ == 0) prefetch(from, (end - begin) * across_.stride);
        copy_strided(from, limit_, across_.stride, end - begin, line_ + done + (begin - left));
      }
      write_zeros(line_ + done + (end - left), right - end);
      done += right - left;
    }
    return line_;
  }

  const ConvAxis down_;
  const ConvAxis across_;
  const int64_t plane_;
  const float* image_;  // at the next tap's channel
  const float* const limit_;
  const int64_t first_pixel_;
  const int64_t pixels_;
  const int64_t top_;
  const int64_t left_;
  float* const line_;
  int64_t row_ = 0;  // the next tap's place in the kernel
  int64_t column_ = 0;
};

}  // namespace opgraft::cpu::OPGRAFT_LEVEL
