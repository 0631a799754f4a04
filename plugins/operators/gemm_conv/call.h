// What GemmConv's kernel gets: a convolution, then an addition and a Relu.
#pragma once

#include <cstdint>

#include "core/operator.h"

namespace opgraft {

// One of the image's two axes.
struct ConvAxis {
  int64_t size;
  int64_t kernel;
  int64_t stride;  // 1 or 2
  int64_t pad;     // before the first pixel
  int64_t out_size;
};

struct GemmConvCall {
  int64_t batch;
  int64_t in_channels;
  int64_t out_channels;
  ConvAxis down;
  ConvAxis across;
  bool relu;
  const float* x;
  const float* weights;
  const float* bias;
  const float* addend;  // of the shape of y, or null
  float* y;
};

// Refuses all but (B, C, H, W), (K, C, h, w) and (K,). An extent may be unknown yet.
void check_convolution(const Shape& x, const Shape& weights, const Shape& bias);

namespace cpu {
void gemm_conv(const GemmConvCall& call, const Executor& executor);
}

}  // namespace opgraft
