// Runs a block's threads as fibers, which give way to each other only at barriers.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda_runtime.h"

// Present under ASan, which must be told of every change of stack.
extern "C" __attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
extern "C" __attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);

namespace emulation {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  ucontext_t context;
  std::vector<char> stack;
  Barrier waiting_at;
};

Fiber fibers[kMaxThreads];
ucontext_t scheduler;
const void* scheduler_stack;
size_t scheduler_stack_bytes;
const std::function<void()>* current_kernel;

void switch_stack(ucontext_t& from, ucontext_t& to, const void* stack, size_t bytes) {
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&saved, stack, bytes);
  swapcontext(&from, &to);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

// A fiber is reused for every block, so it never returns.
void fiber_main() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  }
  for (;;) {
    (*current_kernel)();
    wait_at({});
  }
}

void start(Fiber& fiber) {
  fiber.stack.resize(kStackBytes);
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.data();
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, fiber_main, 0);
}

unsigned in_order(unsigned i, unsigned count) { return settings.reversed ? count - 1 - i : i; }

// On a card, threads that wait at different barriers hang or race.
const Barrier& shared_barrier(unsigned first, unsigned count) {
  const Barrier& shared = fibers[first].waiting_at;
  for (unsigned i = first + 1; i < first + count; ++i) {
    const Barrier& other = fibers[i].waiting_at;
    if (shared.file != other.file || shared.line != other.line) {
      std::fprintf(stderr, "threads %u and %u wait at different barriers (lines %d and %d)\n",
                   first, i, shared.line, other.line);
      std::abort();
    }
  }
  return shared;
}

// A warp runs alone up to the block's next barrier.
void run_warp(unsigned first) {
  do {
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      threadIdx.x = first + in_order(lane, kWarpSize);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.stack.empty()) start(fiber);
      switch_stack(scheduler, fiber.context, fiber.stack.data(), kStackBytes);
    }
  } while (shared_barrier(first, kWarpSize).of_one_warp);
}

void run_block(unsigned threads) {
  const unsigned warps = threads / kWarpSize;
  do {
    for (unsigned warp = 0; warp < warps; ++warp) run_warp(in_order(warp, warps) * kWarpSize);
  } while (shared_barrier(0, threads).file);
}

}  // namespace

void wait_at(const Barrier& barrier) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waiting_at = barrier;
  switch_stack(fiber.context, scheduler, scheduler_stack, scheduler_stack_bytes);
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const int64_t row = config.gridDim.x, blocks = row * config.gridDim.y;
  const unsigned threads = config.blockDim.x;
  record.launches.push_back(config.stream);
  if (blocks < 1 || row > INT32_MAX || config.gridDim.y > 65535 || threads < 1 ||
      threads % kWarpSize || threads > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  if (settings.launch_result != cudaSuccess) return settings.launch_result;
  gridDim = config.gridDim;
  current_kernel = &thread;
  const int64_t count = std::min(blocks, settings.last_blocks_only);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t block = settings.reversed ? blocks - 1 - i : blocks - count + i;
    blockIdx = dim3(static_cast<unsigned>(block % row), static_cast<unsigned>(block / row));
    run_block(threads);
  }
  return cudaSuccess;
}

}  // namespace emulation
