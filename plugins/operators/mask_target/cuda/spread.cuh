// Writes the dense form's channels: the weights, and the copies of each crop.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "operators/mask_target/roi.h"

namespace opgraft::cuda {

// Divides a run of floats per RoI among blocks. A block writes 16 KB in address order, and starts
// on a cache line whatever the run's length and alignment.
class Runs {
 public:
  static constexpr int kStoresPerThread = 4;
  static constexpr int kBlockFloats = 4 * kThreads * kStoresPerThread;
  static constexpr int kLineFloats = 32;

  struct Part {
    int64_t index;  // of the RoI
    int64_t first;  // within the run; negative where the line starts before the run does
  };

  // A RoI's run is its channels from `first_channel` on. Without `output`, there are no runs.
  Runs(const MaskTargetCall& call, float* output, int32_t first_channel)
      : stride_(int64_t{call.channels} * plane(call)),
        length_(stride_ - first_channel * plane(call)),
        start_(output ? output + (stride_ - length_) : nullptr),
        parts_(parts_of_a_run()),
        blocks_(output ? call.batch * call.rois_per_image * parts_of_a_run() : 0) {}

  static __host__ __device__ int32_t plane(const MaskTargetCall& call) {
    return call.options.crop_height * call.options.crop_width;
  }

  static __host__ __device__ int32_t floats_into_line(const float* address) {
    return reinterpret_cast<uintptr_t>(address) / sizeof(float) % kLineFloats;
  }

  __host__ __device__ int64_t blocks() const { return blocks_; }

  __device__ __forceinline__ Part part(int64_t block) const {
    const auto [index, number] = parts_.divide(block);
    return {index, int64_t{number} * kBlockFloats - floats_into_line(start_ + index * stride_)};
  }

  // `four(i)` gives the values from part.first + i on. A thread's i rises by 4 * kThreads a call.
  template <typename Four>
  __device__ __forceinline__ void write(const Part& part, Four four) const {
    float* const to = start_ + part.index * stride_;
    const int32_t begin = static_cast<int32_t>(larger<int64_t>(-part.first, 0));
    const int32_t end = static_cast<int32_t>(smaller<int64_t>(length_ - part.first, kBlockFloats));
    const auto place = [](int turn) {
      return 4 * (turn * kThreads + static_cast<int>(threadIdx.x));
    };
    float4 values[kStoresPerThread];
#pragma unroll
    for (int turn = 0; turn < kStoresPerThread; ++turn) values[turn] = four(place(turn));
#pragma unroll
    for (int turn = 0; turn < kStoresPerThread; ++turn) {
      const int32_t i = place(turn);
      if (i >= begin && i + 4 <= end) {
        // Marked as streaming, these leave the cache first, and the crops stay in it.
        __stcs(reinterpret_cast<float4*>(to + (part.first + i)), values[turn]);
      } else if (i + 4 > begin && i < end) {
        const float each[] = {values[turn].x, values[turn].y, values[turn].z, values[turn].w};
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          if (i + k >= begin && i + k < end) to[part.first + i + k] = each[k];
        }
      }
    }
  }

 private:
  int64_t parts_of_a_run() const {
    const int32_t lead = stride_ % kLineFloats ? kLineFloats - 1 : floats_into_line(start_);
    return divide_up<int64_t>(lead + length_, kBlockFloats);
  }

  int64_t stride_;
  int64_t length_;
  float* start_;
  Divisor parts_;
  int64_t blocks_;
};

__device__ __forceinline__ void write_weights(const MaskTargetCall& call, const Runs& runs,
                                              const Runs::Part& part, int32_t hot_channel) {
  const int32_t plane = Runs::plane(call);
  // With no hot channel, the ones lie before the run.
  const int64_t ones = int64_t{hot_channel} * plane - part.first;
  const auto first_one = static_cast<int32_t>(clamped<int64_t>(ones, -plane, Runs::kBlockFloats));
  runs.write(part, [&](int32_t i) {
    const auto weight = [&](int32_t k) {
      return static_cast<uint32_t>(i + k - first_one) < static_cast<uint32_t>(plane) ? 1.0f : 0.0f;
    };
    return make_float4(weight(0), weight(1), weight(2), weight(3));
  });
}

// Fills a part with copies of `crop`. kWhole: the crop and every copy are aligned groups of four.
template <bool kWhole>
__device__ __forceinline__ void write_copies(const MaskTargetCall& call, const Runs& runs,
                                             const Runs::Part& part, const Divisor& by_plane,
                                             const float* crop) {
  const int32_t plane = Runs::plane(call), step = by_plane.divide(4 * kThreads).remainder;
  // Whole planes are added, to keep the dividend from being negative.
  int32_t next =
      by_plane.divide(part.first + (Runs::kLineFloats * plane + 4 * threadIdx.x)).remainder;
  runs.write(part, [&](int32_t) {
    int32_t at = next;
    next += next + step < plane ? step : step - plane;
    if constexpr (kWhole) {
      return *reinterpret_cast<const float4*>(crop + at);
    } else {
      float each[4];
#pragma unroll
      for (float& value : each) {
        value = crop[at];
        at = at + 1 == plane ? 0 : at + 1;
      }
      return make_float4(each[0], each[1], each[2], each[3]);
    }
  });
}

}  // namespace opgraft::cuda
