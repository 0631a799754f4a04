// What ThresholdedRelu's kernels get.
#pragma once

#include <cstdint>

#include "core/half.h"
#include "core/operator.h"
#include "cpu/levels.h"
#include "cuda/status.h"

namespace opgraft {

// out = x > threshold ? kept : value. Forward, `kept` is x; for the gradient it is dy and the
// value is 0. `out` may be x or `kept` itself, but may not overlap them in part.
struct ThresholdedReluCall {
  double threshold;
  double value;
  DataType type;
  int64_t count;
  const void* x;
  const void* kept;
  void* out;
};

namespace cpu {
// Handles the elements from `begin` to `end`. `stream` bypasses the cache.
template <Level kLevel>
void thresholded_relu_range(const ThresholdedReluCall& call, int64_t begin, int64_t end,
                            bool stream);
}  // namespace cpu

namespace cuda {
[[nodiscard]] cudaError_t thresholded_relu(const ThresholdedReluCall& call, Stream stream);
}

}  // namespace opgraft
