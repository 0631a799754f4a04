// The threads behind calls from Python. ONNX Runtime brings its own.
#pragma once

#include "cpu/executor.h"

namespace opgraft::cpu {

// Runs tasks on the calling thread and on a process-wide pool, which is started on first use and
// again after a fork. A caller that finds the pool busy works alone.
class PoolExecutor final : public Executor {
 public:
  // Uses at most `threads`, and never more than the caller's CPU affinity allows. 0 means all.
  explicit PoolExecutor(int threads) : threads_(threads) {}
  void run(size_t count, Task task, void* context) const override;

 private:
  int threads_;
};

}  // namespace opgraft::cpu
