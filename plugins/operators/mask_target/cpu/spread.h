// Writes the outputs. These loops are where the dense form spends its time.
#pragma once

#include "cpu/levels.h"
#include "cpu/vector.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {

inline constexpr int kLineFloats = kCacheLine / sizeof(float);

// Floats that `repeat` needs after its pattern.
inline constexpr int kRepeatSlack = 2 * kLineFloats;

// Only whole cache lines are streamed: a line written in both ways is flushed in pieces.
template <bool kStream>
void fill(float* out, int64_t count, float value) {
  const Floats values = splat<Floats>(value);
  const int64_t head = kStream ? elements_to_alignment(out, kCacheLine, count) : 0;
  int64_t i = 0;
  for (; i < head; ++i) out[i] = value;
  for (; i + kLineFloats <= count; i += kLineFloats) {
    for (int lane = 0; lane < kLineFloats; lane += kLanes) store<kStream>(out + i + lane, values);
  }
  for (; i < count; ++i) out[i] = value;
}

// Writes `count` floats that cycle through the first `period` of `pattern`. The pattern is
// extended in place, so that any line of the output is one run of it, whatever the alignment.
template <bool kStream>
void repeat(float* out, int64_t count, float* pattern, int32_t period) {
  for (int i = 0; i < kRepeatSlack; ++i) pattern[period + i] = pattern[i];
  period *= divide_up(kLineFloats, period);
  int64_t i = elements_to_alignment(out, kCacheLine, count);
  memcpy(out, pattern, static_cast<size_t>(i) * sizeof(float));
  int32_t phase = static_cast<int32_t>(i);
  for (; i + kLineFloats <= count; i += kLineFloats) {
    for (int lane = 0; lane < kLineFloats; lane += kLanes) {
      store<kStream>(out + i + lane, load<Floats>(pattern + phase + lane));
    }
    phase += kLineFloats;
    if (phase >= period) phase -= period;
  }
  memcpy(out + i, pattern + phase, static_cast<size_t>(count - i) * sizeof(float));
}

}  // namespace opgraft::cpu::OPGRAFT_LEVEL
