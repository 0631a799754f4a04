// For many samples in a bin: a warp makes up to 32 pixels of one row of a crop.
#pragma once

#include "operators/mask_target/cuda/strips.cuh"

namespace opgraft::cuda {

template <typename Pixel, bool kAligned>
class CropByRows {
 public:
  explicit CropByRows(const MaskTargetCall& call)
      : rois_(call.batch * call.rois_per_image),
        rois_per_image_(call.rois_per_image),
        by_rois_(rois_),
        tiles_(divide_up(call.options.crop_width, kWarpSize)),
        blocks_(divide_up<int64_t>(
            rois_ * call.options.crop_height * divide_up(call.options.crop_width, kWarpSize),
            kWarps)) {}

  __host__ __device__ int64_t blocks() const { return blocks_; }

  __device__ __forceinline__ void run(const MaskTargetCall& call, int64_t block) const {
    // Adjacent warps take different RoIs, so a large box is spread over many multiprocessors.
    const int64_t job = block * kWarps + threadIdx.x / kWarpSize;
    const int64_t round = by_rois_.divide(job).quotient, index = job - round * rois_;
    const auto [wide_row, tile] = tiles_.divide(round);
    if (wide_row >= call.options.crop_height) return;
    const int32_t row = static_cast<int32_t>(wide_row), first = tile * kWarpSize;
    const int32_t end = smaller(first + kWarpSize, call.options.crop_width);
    // Spare lanes repeat the last column: the warp needs them all.
    const int32_t column = smaller(first + lane(), end - 1);
    const bool spare = first + lane() >= end;

    const Roi roi = read_roi(call, index, rois_per_image_.divide(index).quotient);
    float* const target = spare ? nullptr : start_pixel(call, index, roi, row, column);
    const float value =
        roi.valid ? finish_crop(call.options, average(call, roi, row, column, first, end)) : 0;
    if (target) *target = value;
  }

 private:
  static constexpr float kMostDirectSamples = 4;

  static __device__ __forceinline__ float average(const MaskTargetCall& call, const Roi& roi,
                                                  int32_t row, int32_t column, int32_t first,
                                                  int32_t end) {
    const MaskTargetOptions& options = call.options;
    const int32_t height = options.crop_height, width = options.crop_width;
    const Mask<Pixel> mask(call, roi);
    const Ruler down(make_side(options, roi.y1, roi.y2, height, mask.height), height);
    const Samples y = find_samples(down, row, options.sample_ratio, height, mask.height);
    if (y.bin.count == 0) return 0;
    const Ruler across(make_side(options, roi.x1, roi.x2, width, mask.width), width);
    const Samples x = find_samples(across, column, options.sample_ratio, width, mask.width);

    const float samples = down.side.per_bin * fmaxf(across.side.per_bin, 1);
    // Samples over two pixels apart skip most of what a strip would read.
    const bool direct = samples <= kMostDirectSamples ||
                        fmaxf(fabsf(down.step), fabsf(across.step)) > 2 || mask.width < kPackPixels;
    const float sum = direct ? sum_directly(mask, y, x)
                             : Strips<Pixel, kAligned>::sum(
                                   mask, y, x, pixels_of(across, first, end, mask.width));
    return sum / samples;
  }

  static __device__ __forceinline__ float sum_directly(const Mask<Pixel>& mask, const Samples& y,
                                                       const Samples& x) {
    float sum = 0;
#pragma unroll 1
    for (int32_t i = 0; i < y.bin.count; ++i) {
      const Tap row = make_tap(y.bin, y.step, i, mask.height);
#pragma unroll 1
      for (int32_t j = 0; j < x.bin.count; ++j) {
        sum += mask.interpolate(row, make_tap(x.bin, x.step, j, mask.width));
      }
    }
    return sum;
  }

  int64_t rois_;
  Divisor rois_per_image_;
  Divisor by_rois_;
  Divisor tiles_;
  int64_t blocks_;
};

}  // namespace opgraft::cuda
