// What both ways of cropping share: a box's samples, the mask's pixels, and a crop's place.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "operators/mask_target/sampling.h"

namespace opgraft::cuda {

// Up to here, a float32 position is right to a tenth of a pixel, and sample numbers are exact.
inline constexpr float kLargestOrdinary = 1 << 18;
// Nearer than this to the mask's border, float32 cannot tell on which side a sample lies.
inline constexpr float kDoubt = 0x1p-18f;

// A GPU converts and rounds at an eighth of the speed at which it adds. Adding this rounds a float
// below 2^22 to a whole number, which then stands in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

__device__ __forceinline__ float nearest_whole(float value) { return value + kRounder - kRounder; }

__device__ __forceinline__ int32_t to_integer(float whole) {
  return static_cast<int32_t>(__float_as_uint(whole + kRounder) - __float_as_uint(kRounder));
}

__device__ __forceinline__ float to_float(int32_t whole) {
  return float_from_bits(__float_as_uint(kRounder) + whole) - kRounder;
}

// A position as the nearest pixel and the way from there, so that it is as good far from the
// origin as near it.
struct Position {
  float pixel;
  float offset;
};

// The samples along one side of a box, in float32: most GPUs run double 64 times slower.
struct Ruler {
  __device__ __forceinline__ Ruler(const Side& box, int32_t bins) : side(box) {
    const float total = side.per_bin * static_cast<float>(bins), reciprocal = __fdividef(1, total);
    step = side.length * reciprocal;
    step_error = fmaf(-step, total, side.length) * reciprocal;
  }

  __device__ __forceinline__ bool ordinary() const {
    return fabsf(side.start) <= kLargestOrdinary && fabsf(side.length) <= kLargestOrdinary;
  }

  // The whole pixels leave the sum before it is rounded. Only for an ordinary box.
  __device__ __forceinline__ Position at(float sample) const {
    const float steps = sample + 0.5f, origin = floorf(side.start);
    const float pixel = nearest_whole(fmaf(steps, step, side.start));
    return {pixel,
            fmaf(steps, step, origin - pixel) + fmaf(steps, step_error, side.start - origin)};
  }

  Side side;
  float step;
  float step_error;  // the true step minus `step`
};

// Likewise, a byte placed in the mantissa of 2^23 makes that float plus the byte.
inline constexpr uint32_t kByteBiasBits = 0x4b000000;
inline constexpr float kByteBias = 0x1p23f;

__device__ __forceinline__ float read_pixel(const uint8_t* at) {
  return float_from_bits(kByteBiasBits | __ldg(at)) - kByteBias;
}
__device__ __forceinline__ float read_pixel(const Float16* at) {
  return widen(Float16{__ldg(&at->bits)});
}
__device__ __forceinline__ float read_pixel(const float* at) { return __ldg(at); }

template <typename Pixel>
struct Mask {
  __device__ __forceinline__ Mask(const MaskTargetCall& call, const Roi& roi)
      : pixels(static_cast<const Pixel*>(call.masks) + roi.mask_offset),
        height(call.height),
        width(call.width) {}

  // A mask has at most 2^32 pixels.
  __device__ __forceinline__ const Pixel* at(uint32_t y, uint32_t x) const {
    return pixels + (y * static_cast<uint32_t>(width) + x);
  }

  __device__ __forceinline__ float interpolate(const Tap& y, const Tap& x) const {
    const auto along = [&](int32_t row) {
      return (1 - x.share) * read_pixel(at(row, x.low)) + x.share * read_pixel(at(row, x.high));
    };
    return (1 - y.share) * along(y.low) + y.share * along(y.high);
  }

  const Pixel* pixels;
  int32_t height;
  int32_t width;
};

// Returns a pixel's place in the first channel. Where that is the only one, this writes its weight.
__device__ __forceinline__ float* start_pixel(const MaskTargetCall& call, int64_t index,
                                              const Roi& roi, int32_t row, int32_t column) {
  const int32_t width = call.options.crop_width, plane = call.options.crop_height * width;
  const int64_t at = index * (int64_t{call.channels} * plane) + (row * width + column);
  if (call.channels == 1 && call.weights) call.weights[at] = roi.hot_channel == 0 ? 1.0f : 0.0f;
  return call.targets + at;
}

}  // namespace opgraft::cuda
