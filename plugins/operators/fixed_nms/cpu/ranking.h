// Hands out an image's candidates, best first, and sorts little more than is asked for.
//
// A sample of the scores picks a band of ranks that holds about as many as are wanted. One vector
// scan collects that band, and only it is sorted. Each band is four times as large as the last.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "operators/fixed_nms/cpu/simd.h"

namespace opgraft::nms {

struct Keys {
  SortKey* data;
  int32_t count;
};

// A radix sort by rank, which keeps equal ranks in order. The result is in either buffer.
inline Keys sorted(Keys keys, SortKey* spare) {
  constexpr int kDigits = 4, kFewKeys = 48;
  if (keys.count <= kFewKeys) {
    std::sort(keys.data, keys.data + keys.count);
    return keys;
  }
  const auto digit = [](SortKey key, int place) { return rank_in(key) >> 8 * place & 0xff; };
  std::array<int32_t, 256> tallies[kDigits] = {};
  for (int32_t i = 0; i < keys.count; ++i) {
    for (int place = 0; place < kDigits; ++place) ++tallies[place][digit(keys.data[i], place)];
  }
  for (int place = 0; place < kDigits; ++place) {
    auto& next = tallies[place];
    if (next[digit(keys.data[0], place)] == keys.count) continue;
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (int32_t i = 0; i < keys.count; ++i) {
      spare[next[digit(keys.data[i], place)]++] = keys.data[i];
    }
    std::swap(keys.data, spare);
  }
  return keys;
}

template <cpu::Level kLevel>
class Ranking {
 public:
  // Only the scores that rank below `limit` count. Both buffers have room for all `count` of them.
  Ranking(const float* scores, int32_t count, uint32_t limit, int64_t wanted, SortKey* keys,
          SortKey* spare)
      : scores_(scores), count_(count), limit_(limit), keys_(keys), spare_(spare) {
    while (stride_ * kSamples < wanted) stride_ *= 2;
  }

  bool has_more() const { return done_ < limit_; }

  // The keys last until the next call.
  Keys next_band() {
    const Band band = {done_, end_of_band()};
    done_ = band.end;
    stride_ *= 4;
    return sorted({keys_, collect_keys<kLevel>(scores_, count_, band, keys_)}, spare_);
  }

 private:
  // A band ends after this many of the samples, so it holds about `stride_` times as many scores.
  static constexpr int kSamples = 12;

  uint32_t end_of_band() const {
    std::array<uint32_t, kSamples> best;  // rising
    best.fill(limit_ - 1);
    uint32_t jitter = 0;
    for (int64_t at = 0; at + stride_ <= count_; at += stride_) {
      // Scores come class by class, and an even stride would meet only some classes.
      jitter += 0x9e3779b9u;
      const uint32_t rank = rank_of_score(scores_[at + (jitter * stride_ >> 32)]);
      if (rank >= best.back() || rank < done_) continue;
      const auto place = std::upper_bound(best.begin(), best.end(), rank);
      std::copy_backward(place, best.end() - 1, best.end());
      *place = rank;
    }
    return best.back() + 1;
  }

  const float* scores_;
  int32_t count_;
  uint32_t limit_;
  SortKey* keys_;
  SortKey* spare_;
  int64_t stride_ = 32;
  uint32_t done_ = 0;  // lower ranks have been handed out
};

}  // namespace opgraft::nms
