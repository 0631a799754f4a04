// Splits a call into blocks of pixels whose taps fit in the second level of the cache.
#include <thread>

#include "cpu/executor.h"
#include "cpu/scratch.h"
#include "operators/gemm_conv/cpu/job.h"

namespace opgraft::cpu {
namespace {

constexpr int64_t kBlockValues = 72 << 10;
constexpr int64_t kMostTaps = 512;
constexpr int64_t kMostPixels = 16 * kPixelStep;
// With fewer output channels, a task would mostly copy pixels.
constexpr int64_t kFewestChannels = 4 * kChannelStep;

// The size of about equal parts that are multiples of `step`. `most` is one too.
int64_t even_share(int64_t count, int64_t most, int64_t step) {
  return divide_up(divide_up(count, divide_up(count, most)), step) * step;
}

// A small map has too few blocks for the cores. Its tasks then take some of the channels each.
int64_t channels_per_task(int64_t channels, int64_t blocks) {
  static const int64_t cores = larger<int64_t>(std::thread::hardware_concurrency(), 1);
  const int64_t share = larger(divide_up(channels, divide_up(2 * cores, blocks)), kFewestChannels);
  return even_share(channels, share, kChannelStep);
}

}  // namespace

void gemm_conv(const GemmConvCall& call, const Executor& executor) {
  const int64_t pixels = call.down.out_size * call.across.out_size;
  const int64_t all_taps = call.in_channels * call.down.kernel * call.across.kernel;
  const int64_t taps = even_share(larger<int64_t>(all_taps, 1), kMostTaps, 16);
  const int64_t fitting = smaller(kBlockValues / taps / kPixelStep * kPixelStep, kMostPixels);
  const int64_t step = even_share(pixels, fitting, kPixelStep), blocks = divide_up(pixels, step);
  const int64_t channels = channels_per_task(call.out_channels, call.batch * blocks);
  const int64_t parts = divide_up(call.out_channels, channels);

  visit_level([&](auto level) {
    constexpr Level kLevel = decltype(level)::value;
    for_each_range(executor, call.batch * blocks * parts, 1, [&](int64_t task, int64_t) {
      const int64_t block = task % blocks, channel = task / blocks % parts * channels;
      const ConvJob job{task / blocks / parts,
                        block * step,
                        static_cast<int32_t>(smaller(step, pixels - block * step)),
                        channel,
                        smaller(channel + channels, call.out_channels),
                        static_cast<int32_t>(taps)};
      run_conv_job<kLevel>(call, job, Scratch(conv_scratch_bytes<kLevel>(call, job)).data());
    });
  });
}

}  // namespace opgraft::cpu
