// The CPU kernels, as the adapters call them.
#pragma once

#include <cstddef>

#include "core/mask_target.h"
#include "core/thresholded_relu.h"

namespace opgraft::cpu {

// Runs task(context, i) for every i below count, on any threads, and returns when all are done.
class Executor {
 public:
  using Task = void (*)(void* context, size_t index);
  virtual void run(size_t count, Task task, void* context) const = 0;

 protected:
  ~Executor() = default;
};

void mask_target(const MaskTargetCall& call, const Executor& executor);
void thresholded_relu(const ThresholdedReluCall& call, const Executor& executor);

// memcpy, shared among threads.
void copy(void* to, const void* from, int64_t bytes, const Executor& executor);

}  // namespace opgraft::cpu
