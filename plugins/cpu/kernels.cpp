// Splits a call into tasks for the active level.
#include "cpu/kernels.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "cpu/levels.h"

namespace opgraft::cpu {
namespace {

// An output this large would push itself and the inputs out of the cache, so it bypasses it.
constexpr int64_t kStreamFromBytes = 16 << 20;
// Below this, waking another thread costs more than it saves.
constexpr int64_t kParallelFromBytes = 256 << 10;
constexpr int64_t kBytesPerTask = 64 << 10;
constexpr int64_t kMaxTasks = 256;

template <typename Body>
void for_each_range(const Executor& executor, int64_t count, int64_t grain, Body body) {
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  auto task = [&](size_t index) {
    const int64_t begin = static_cast<int64_t>(index) * grain;
    body(begin, smaller(begin + grain, count));
  };
  executor.run(
      static_cast<size_t>(divide_up(count, grain)),
      [](void* context, size_t index) { (*static_cast<decltype(task)*>(context))(index); }, &task);
}

}  // namespace

void mask_target(const MaskTargetCall& call, const Executor& executor) {
  const Level& level = active_level();
  const int64_t rois = call.batch * call.rois_per_image;
  const int64_t bytes_per_roi = int64_t{2 * sizeof(float)} * call.channels *
                                call.options.crop_height * call.options.crop_width;
  const bool stream = rois * bytes_per_roi >= kStreamFromBytes;
  const size_t scratch_bytes =
      divide_up(level.mask_target_scratch_bytes(call), kCacheLine) * kCacheLine;
  // Box sizes vary a lot, so tasks stay small and the threads balance themselves.
  const int64_t grain = larger(clamped<int64_t>(kParallelFromBytes / bytes_per_roi, 1, 4),
                               divide_up(rois, kMaxTasks));
  std::atomic<bool> out_of_memory{false};
  for_each_range(executor, rois, grain, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<void, void (*)(void*)> scratch(
        std::aligned_alloc(kCacheLine, scratch_bytes), std::free);
    if (scratch) {
      level.mask_target(call, begin, end, stream, scratch.get());
    } else {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

void thresholded_relu(const ThresholdedReluCall& call, const Executor& executor) {
  const Level& level = active_level();
  const int64_t element = visit_float_type(call.type, [](auto x) { return int64_t{sizeof x}; });
  const int64_t bytes = call.count * element;
  // In place, the line is in the cache already.
  const bool stream = bytes >= kStreamFromBytes && call.out != call.x && call.out != call.kept;
  const int64_t grain = bytes < kParallelFromBytes
                            ? call.count
                            : divide_up(bytes, kMaxTasks * kBytesPerTask) * kBytesPerTask / element;
  for_each_range(executor, call.count, grain, [&](int64_t begin, int64_t end) {
    level.thresholded_relu(call, begin, end, stream);
  });
}

void copy(void* to, const void* from, int64_t bytes, const Executor& executor) {
  const int64_t grain = divide_up(bytes, kMaxTasks * kParallelFromBytes) * kParallelFromBytes;
  for_each_range(executor, bytes, grain, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                end - begin);
  });
}

}  // namespace opgraft::cpu
