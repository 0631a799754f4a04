// The CUDA kernels' launchers. Each launches only on the stream it is given, never
// allocates or synchronises, and returns the first error of a launch.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "core/mask_target.h"
#include "core/thresholded_relu.h"

namespace opgraft::cuda {

[[nodiscard]] cudaError_t mask_target(const MaskTargetCall& call, cudaStream_t stream);
[[nodiscard]] cudaError_t thresholded_relu(const ThresholdedReluCall& call, cudaStream_t stream);

// For adapters, which report failures through exceptions.
inline void check_launch(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("the CUDA launch failed: ") + cudaGetErrorString(error) +
                           "; `opgraft doctor` checks the driver and the GPU");
}

}  // namespace opgraft::cuda
