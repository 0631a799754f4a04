// Splits a call into tasks, each with scratch memory of its own.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/executor.h"
#include "operators/mask_target/call.h"

namespace opgraft::cpu {
namespace {

template <Level kLevel>
void run_tasks(const MaskTargetCall& call, const Executor& executor) {
  const int64_t rois = call.batch * call.rois_per_image;
  const int64_t bytes_per_roi = int64_t{2 * sizeof(float)} * call.channels *
                                call.options.crop_height * call.options.crop_width;
  const bool stream = rois * bytes_per_roi >= kStreamFromBytes;
  const size_t scratch_bytes =
      divide_up(mask_target_scratch_bytes<kLevel>(call), kCacheLine) * kCacheLine;
  // Box sizes vary a lot, so tasks stay small and the threads balance themselves.
  const int64_t grain = larger(clamped<int64_t>(kParallelFromBytes / bytes_per_roi, 1, 4),
                               divide_up(rois, kMaxTasks));
  std::atomic<bool> out_of_memory{false};
  for_each_range(executor, rois, grain, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<void, void (*)(void*)> scratch(
        std::aligned_alloc(kCacheLine, scratch_bytes), std::free);
    if (scratch) {
      mask_target_range<kLevel>(call, begin, end, stream, scratch.get());
    } else {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace

void mask_target(const MaskTargetCall& call, const Executor& executor) {
  visit_level([&](auto level) { run_tasks<decltype(level)::value>(call, executor); });
}

}  // namespace opgraft::cpu
