#include "cuda/launch.cuh"
#include "operators/tally/call.h"

namespace opgraft::cuda {
namespace {

__global__ void tally_kernel(const TallyCall call, const bool mixed) {
  const int64_t row = block_number() * kThreads + threadIdx.x;
  if (row < call.rows) mixed ? tile_row(call, row) : mix_row(call, row);
}

}  // namespace

cudaError_t tally(const TallyCall& call, Stream stream) {
  if (call.rows == 0) return cudaSuccess;
  const int64_t blocks = divide_up<int64_t>(call.rows, kThreads);
  const cudaError_t error = launch(tally_kernel, blocks, stream, call, false);
  return error == cudaSuccess ? launch(tally_kernel, blocks, stream, call, true) : error;
}

}  // namespace opgraft::cuda
