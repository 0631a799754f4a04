// A toy operator that needs all that a description can state.
//
// It mixes one to three (R, N) tensors by `gains`. `tiled` repeats the mix to the width that `size`
// gives, and `positive` says which of its rows sum to more than 0.
#pragma once

#include "core/half.h"
#include "core/operator.h"
#include "cuda/status.h"

namespace opgraft {

struct TallyCall {
  const float* parts[3];
  float gains[3];
  int32_t count;
  int64_t rows, columns, width;
  float* mix;  // the workspace
  float* tiled;
  void* positive;
  DataType flag_type;
};

OPGRAFT_INLINE void mix_row(const TallyCall& call, int64_t row) {
  for (int64_t i = row * call.columns; i < (row + 1) * call.columns; ++i) {
    call.mix[i] = 0;
    for (int32_t k = 0; k < call.count; ++k) call.mix[i] += call.gains[k] * call.parts[k][i];
  }
}

OPGRAFT_INLINE void tile_row(const TallyCall& call, int64_t row) {
  const float* mix = call.mix + row * call.columns;
  for (int64_t i = 0; i < call.width; ++i) call.tiled[row * call.width + i] = mix[i % call.columns];
  if (!call.positive) return;  // TensorRT may give an unused output no address
  float sum = 0;
  for (int64_t i = 0; i < call.columns; ++i) sum += mix[i];
  if (call.flag_type == DataType::kFloat16) {
    static_cast<Float16*>(call.positive)[row].bits = sum > 0 ? 0x3c00 : 0;
  } else if (call.flag_type == DataType::kBool) {
    static_cast<bool*>(call.positive)[row] = sum > 0;
  } else {
    static_cast<int32_t*>(call.positive)[row] = sum > 0;
  }
}

namespace cuda {
cudaError_t tally(const TallyCall& call, Stream stream);
}

}  // namespace opgraft
