// For few samples in a bin: a thread reads its own samples, with no shared memory and no barrier.
#pragma once

#include "operators/mask_target/cuda/crop.cuh"

namespace opgraft::cuda {

// One column of one RoI's crop, with kRatio samples per bin and axis.
template <typename Pixel, int kRatio>
class CropColumn {
 public:
  __device__ __forceinline__ CropColumn(const MaskTargetCall& call, const Roi& roi, int32_t column)
      : mask_(call, roi), down_(side(call, roi.y1, roi.y2, mask_.height)) {
    place(side(call, roi.x1, roi.x2, mask_.width), column, call.options.crop_width, mask_.width,
          across_);
  }

  __device__ __forceinline__ float at(const MaskTargetCall& call, int32_t row) const {
    Sample rows[kRatio];
    place(down_, row, call.options.crop_height, mask_.height, rows);
    float sum = 0;
    // Samples outside the mask are read too, at its edge, so that all loads are in flight at once.
#pragma unroll
    for (const Sample& y : rows) {
#pragma unroll
      for (const Sample& x : across_) {
        const float value = mask_.interpolate(y.tap, x.tap);
        sum += y.inside && x.inside ? value : 0;
      }
    }
    return finish_crop(call.options, sum / (kRatio * kRatio));
  }

 private:
  struct Sample {
    Tap tap;  // `low` is the nearest pixel, and `high` its neighbour on either side
    bool inside;
  };

  static __device__ __forceinline__ Side side(const MaskTargetCall& call, float from, float to,
                                              int32_t size) {
    MaskTargetOptions options = call.options;
    options.sample_ratio = kRatio;
    return make_side(options, from, to, 1, size);
  }

  // Both products are exact in double and nothing is divided before the test, so a sample that is
  // exactly on the border is inside. Without a division, this needs few registers.
  static __device__ __forceinline__ bool place_exactly(const Side& side, float sample, float total,
                                                       float size, Position& position) {
    const double scaled = fma(sample + 0.5, double{side.length}, double{side.start} * total);
    position = {};
    if (!(scaled >= -total && scaled <= double{size} * total)) return false;
    const float reciprocal = __fdividef(1, total);
    position.pixel = rintf(static_cast<float>(scaled) * reciprocal);
    position.offset = static_cast<float>(scaled - double{position.pixel} * total) * reciprocal;
    return true;
  }

  static __device__ __forceinline__ void place(const Side& side, int32_t bin, int32_t bins,
                                               int32_t size, Sample (&samples)[kRatio]) {
    const Ruler ruler(side, bins);
    const float first = static_cast<float>(bin * kRatio), limit = static_cast<float>(size);
    Position positions[kRatio];
    bool certain = ruler.ordinary();
#pragma unroll
    for (int i = 0; i < kRatio; ++i) {
      const auto [pixel, offset] = positions[i] = ruler.at(first + i);
      const float margin = fminf(pixel + 1 + offset, limit - pixel - offset);
      samples[i].inside = margin > 0;
      certain = certain && fabsf(margin) > kDoubt;
    }
    if (!certain) {
      const float total = static_cast<float>(bins * kRatio);
#pragma unroll
      for (int i = 0; i < kRatio; ++i) {
        samples[i].inside = place_exactly(side, first + i, total, limit, positions[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRatio; ++i) {
      const int32_t nearest = to_integer(positions[i].pixel);
      const int32_t other = nearest + (positions[i].offset < 0 ? -1 : 1);
      samples[i].tap = {clamped(nearest, 0, size - 1), clamped(other, 0, size - 1),
                        fabsf(positions[i].offset)};
    }
  }

  Mask<Pixel> mask_;
  Side down_;
  Sample across_[kRatio];
};

// A thread makes a few pixels below each other, which share the box and the column's samples.
template <typename Pixel, int kRatio>
class CropByPixels {
 public:
  explicit CropByPixels(const MaskTargetCall& call)
      : rois_(call.batch * call.rois_per_image),
        rows_(call.channels < kManyChannels ? kRows : kRowsWithManyChannels),
        rois_per_image_(call.rois_per_image),
        columns_(call.options.crop_width),
        bands_(bands(call)),
        blocks_(divide_up<int64_t>(rois_ * bands(call) * call.options.crop_width, kThreads)) {}

  __host__ __device__ int64_t blocks() const { return blocks_; }

  __device__ __forceinline__ void run(const MaskTargetCall& call, int64_t block) const {
    const auto [line, column] = columns_.divide(block * kThreads + threadIdx.x);
    const auto [index, band] = bands_.divide(line);
    if (index >= rois_) return;
    const Roi roi = read_roi(call, index, rois_per_image_.divide(index).quotient);
    const CropColumn<Pixel, kRatio> crop(call, roi, column);
    const int32_t end = smaller((band + 1) * rows_, call.options.crop_height);
#pragma unroll 1
    for (int32_t row = band * rows_; row < end; ++row) {
      const float value = roi.valid ? crop.at(call, row) : 0;
      *start_pixel(call, index, roi, row, column) = value;
    }
  }

 private:
  static constexpr int kRows = 2;
  // The weights then take longer than the crops, which should leave them most of the GPU.
  static constexpr int kManyChannels = 32;
  static constexpr int kRowsWithManyChannels = 4;

  int32_t bands(const MaskTargetCall& call) const {
    return divide_up(call.options.crop_height, rows_);
  }

  int64_t rois_;
  int32_t rows_;
  Divisor rois_per_image_;
  Divisor columns_;
  Divisor bands_;
  int64_t blocks_;
};

}  // namespace opgraft::cuda
