// A convolution as a matrix product: weights by taps, times taps by pixels.
//
// A tap is one input channel at one place of the kernel. The lanes of a vector hold neighbouring
// pixels, so the weights are read where they lie, and no tensor changes its layout.
#pragma once

#include "cpu/levels.h"
#include "operators/gemm_conv/call.h"

namespace opgraft::cpu {

// Every level's panel of pixels divides this, and its round of output channels the next.
inline constexpr int kPixelStep = 48;
inline constexpr int kChannelStep = 24;

// Some pixels of one image, counted along the output's rows, in some of the output channels.
struct ConvJob {
  int64_t image;
  int64_t first_pixel;
  int32_t pixels;
  int64_t first_channel;
  int64_t end_channel;
  int32_t taps_at_once;
};

template <Level kLevel>
size_t conv_scratch_bytes(const GemmConvCall& call, const ConvJob& job);

// `scratch` is aligned to a cache line.
template <Level kLevel>
void run_conv_job(const GemmConvCall& call, const ConvJob& job, void* scratch);

}  // namespace opgraft::cpu
