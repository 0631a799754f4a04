// Turns a launcher's result into an exception, in a build with or without CUDA.
#pragma once

#include <stdexcept>
#include <string>

#ifdef OPGRAFT_WITH_CUDA
#include <cuda_runtime_api.h>
#else
enum cudaError_t : int;
#endif

namespace opgraft::cuda {

// `launch` must be a generic lambda. Without CUDA it is then never compiled, and needs no kernel.
template <typename Launch>
void check_launch([[maybe_unused]] struct CUstream_st* stream, [[maybe_unused]] Launch launch) {
#ifdef OPGRAFT_WITH_CUDA
  if (const cudaError_t error = launch(stream); error != cudaSuccess) {
    throw std::runtime_error(std::string("the CUDA launch failed: ") + cudaGetErrorString(error) +
                             "; `opgraft doctor` checks the driver and the GPU");
  }
#else
  throw std::runtime_error(
      "this opgraft was built without its CUDA kernels; put nvcc on PATH and reinstall it, or move "
      "the tensors to the CPU");
#endif
}

}  // namespace opgraft::cuda
