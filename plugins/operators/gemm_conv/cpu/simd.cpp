// GemmConv's task, at one level.
#include "cpu/scratch.h"
#include "operators/gemm_conv/cpu/taps.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {
namespace {

// The sums of a round of channels for a panel of pixels fill three quarters of the registers.
#if defined(OPGRAFT_AVX512) || defined(__aarch64__)
constexpr int kRoundChannels = 8, kPanelVectors = 3;
#else
constexpr int kRoundChannels = 6, kPanelVectors = 2;
#endif
constexpr int kPanelPixels = kPanelVectors * kLanes;
constexpr int kLineValues = kCacheLine / sizeof(float);
static_assert(kPixelStep % kPanelPixels == 0 && kChannelStep % kRoundChannels == 0);

class Block {
 public:
  Block(const GemmConvCall& call, const ConvJob& job, void* scratch)
      : call_(call),
        job_(job),
        all_taps_(call.in_channels * call.down.kernel * call.across.kernel),
        plane_(call.down.out_size * call.across.out_size),
        // A spare line spreads the panels over the cache's sets.
        panel_step_(job.taps_at_once * kPanelPixels + kLineValues),
        parts_(scratch),
        panels_(parts_.take<float>(divide_up(job.pixels, kPanelPixels) * panel_step_)),
        line_(parts_.take<float>(job.pixels + kLanes)) {}

  size_t scratch_bytes() const { return parts_.bytes(); }

  void compute() {
    TapReader reader(call_, job_, line_);
    do {
      taps_ = static_cast<int>(smaller<int64_t>(all_taps_ - first_tap_, job_.taps_at_once));
      for (int tap = 0; tap < taps_; ++tap) pack(reader.next(), panels_ + tap * kPanelPixels);
      for (int64_t channel = job_.first_channel; channel < job_.end_channel;
           channel += kRoundChannels) {
        for (int pixel = 0; pixel < job_.pixels; pixel += kPanelPixels) {
          multiply<kPanelVectors>(channel, pixel);
        }
      }
    } while ((first_tap_ += taps_) < all_taps_);
  }

 private:
  OPGRAFT_INLINE void pack(const float* from, float* to) const {
    int left = job_.pixels;
    for (; left >= kPanelPixels; left -= kPanelPixels, from += kPanelPixels, to += panel_step_) {
#pragma GCC unroll 3
      for (int at = 0; at < kPanelPixels; at += kLanes) store(to + at, load<Floats>(from + at));
    }
    for (int at = 0; at < left; at += kLanes) {
      store(to + at, load_first(from + at, smaller(left - at, kLanes)));
    }
  }

  // The last panel may need fewer vectors.
  template <int kVectors>
  __attribute__((noinline)) void multiply(int64_t channel, int pixel) const {
    const int pixels = smaller(job_.pixels - pixel, kPanelPixels);
    if constexpr (kVectors > 1) {
      if (pixels <= (kVectors - 1) * kLanes) return multiply<kVectors - 1>(channel, pixel);
    }
    const int channels =
        static_cast<int>(smaller<int64_t>(job_.end_channel - channel, kRoundChannels));
    const int64_t offset =
        (job_.image * call_.out_channels + channel) * plane_ + job_.first_pixel + pixel;
    prefetch_next_round(call_.y + offset);
    if (call_.addend && first_tap_ == 0) prefetch_next_round(call_.addend + offset);

    // Past the last channel, that one is computed again.
    const float* weights[kRoundChannels];
#pragma GCC unroll 8
    for (int i = 0; i < kRoundChannels; ++i) {
      weights[i] = call_.weights + (channel + smaller(i, channels - 1)) * all_taps_ + first_tap_;
    }
    if (pixel == 0) prefetch_next_weights(weights[0]);
    Floats sums[kRoundChannels][kVectors] = {};
    const float* inputs = panels_ + pixel / kPanelPixels * panel_step_;
#pragma GCC unroll 2
    for (int64_t tap = 0; tap < taps_; ++tap, inputs += kPanelPixels) {
#pragma GCC unroll 8
      for (int i = 0; i < kRoundChannels; ++i) {
        const Floats weight = splat<Floats>(weights[i][tap]);
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) sums[i][v] += weight * load<Floats>(inputs + v * kLanes);
      }
    }

    const float* const earlier = first_tap_ ? call_.y : call_.addend;
    const bool last = first_tap_ + taps_ == all_taps_;
    const Floats least = splat<Floats>(call_.relu && last ? 0 : -INFINITY);
    float* const y = call_.y;
    const int64_t plane = plane_;
#pragma GCC unroll 8
    for (int i = 0; i < kRoundChannels; ++i) {
      if (i == channels) break;
      const Floats bias = splat<Floats>(last ? call_.bias[channel + i] : 0);
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = offset + i * plane + v * kLanes;
        const int count = v + 1 < kVectors ? kLanes : pixels - v * kLanes;
        Floats value = sums[i][v] + bias;
        if (earlier) value += load_first(earlier + at, count);
        store_first(y + at, value < least ? least : value, count);  // which keeps NaN
      }
    }
  }

  OPGRAFT_INLINE void prefetch_next_round(const float* panel) const {
    for (int i = kRoundChannels; i < 2 * kRoundChannels; ++i) {
      for (int at = 0; at < kPanelPixels; at += kLineValues) {
        prefetch_far(reinterpret_cast<uintptr_t>(panel) + (i * plane_ + at) * sizeof(float));
      }
    }
  }

  OPGRAFT_INLINE void prefetch_next_weights(const float* weights) const {
    for (int i = kRoundChannels; i < 2 * kRoundChannels; ++i) {
      for (int at = 0; at < smaller(taps_, 4 * kLineValues); at += kLineValues) {
        prefetch_far(reinterpret_cast<uintptr_t>(weights) + (i * all_taps_ + at) * sizeof(float));
      }
    }
  }

  const GemmConvCall& call_;
  const ConvJob& job_;
  const int64_t all_taps_;
  const int64_t plane_;  // of the output
  const int64_t panel_step_;
  ScratchParts parts_;
  float* const panels_;  // by panel, tap and pixel
  float* const line_;
  int64_t first_tap_ = 0;  // of those in the panels
  int taps_ = 0;
};

}  // namespace
}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
size_t conv_scratch_bytes(const GemmConvCall& call, const ConvJob& job) {
  return OPGRAFT_LEVEL::Block(call, job, nullptr).scratch_bytes();
}

template <Level>
void run_conv_job(const GemmConvCall& call, const ConvJob& job, void* scratch) {
  OPGRAFT_LEVEL::Block(call, job, scratch).compute();
}

template size_t conv_scratch_bytes<Level::OPGRAFT_LEVEL>(const GemmConvCall&, const ConvJob&);
template void run_conv_job<Level::OPGRAFT_LEVEL>(const GemmConvCall&, const ConvJob&, void*);

}  // namespace opgraft::cpu
