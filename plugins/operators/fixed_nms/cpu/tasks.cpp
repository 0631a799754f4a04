// The greedy walk, and how threads share it: by image, or for one image by candidate.
#include "cpu/executor.h"
#include "operators/fixed_nms/cpu/kept.h"
#include "operators/fixed_nms/cpu/ranking.h"

namespace opgraft::cpu {
namespace {

using namespace nms;

constexpr int32_t kTile = 256;
constexpr int32_t kCandidatesPerTask = 32;
// With fewer kept boxes to meet, a tile is done before another thread has woken.
constexpr int64_t kParallelFromPages = 32;
constexpr int64_t kParallelFromBoxes = 1024;
constexpr SortKey kDropped = ~SortKey{0};

template <Level kLevel>
class Walk {
 public:
  // `helpers` is null where the threads are busy with other images.
  Walk(const FixedNmsCall& call, int64_t image, const Executor* helpers)
      : call_(call),
        image_(image),
        helpers_(helpers),
        indices_(call.indices + image * call.max_outputs),
        kept_(call) {}

  void run() {
    const int64_t first = image_ * call_.boxes_per_image;
    Ranking<kLevel> ranking(call_.scores + first, call_.boxes_per_image, call_.rank_limit,
                            2 * int64_t{call_.most_kept}, call_.keys + first,
                            call_.spare_keys + first);
    while (ranking.has_more() && !is_full()) {
      const Keys band = ranking.next_band();
      for (int32_t at = 0; at < band.count && !is_full(); at += kTile) {
        settle({band.data + at, smaller(kTile, band.count - at)});
      }
    }
    std::fill(indices_ + count_, indices_ + call_.max_outputs, -1);
    call_.counts[image_] = count_;
  }

 private:
  bool is_full() const { return count_ == call_.most_kept; }

  // What earlier tiles suppress needs no order, so threads can share that part.
  void drop_suppressed(Keys tile) const {
    for_each_range(*helpers_, tile.count, kCandidatesPerTask, [&](int64_t begin, int64_t end) {
      for (SortKey* key = tile.data + begin; key < tile.data + end; ++key) {
        if (kept_.suppresses(read_candidate(call_, image_, *key), kept_.begin())) *key = kDropped;
      }
    });
  }

  void settle(Keys tile) {
    const bool shared = helpers_ && kept_.pages_per_file() >= kParallelFromPages;
    if (shared) drop_suppressed(tile);
    const Page* unmet = shared ? kept_.end() : kept_.begin();
    for (const SortKey* key = tile.data; key < tile.data + tile.count && !is_full(); ++key) {
      if (*key == kDropped) continue;
      const Candidate candidate = read_candidate(call_, image_, *key);
      if (!candidate.finite || kept_.suppresses(candidate, unmet)) continue;
      kept_.add(candidate);
      indices_[count_++] = index_in(*key);
    }
  }

  const FixedNmsCall& call_;
  int64_t image_;
  const Executor* helpers_;
  int64_t* indices_;
  Kept<kLevel> kept_;
  int32_t count_ = 0;
};

template <Level kLevel>
void run_tasks(const FixedNmsCall& call, const Executor& executor) {
  const int64_t grain = larger(divide_up<int64_t>(kParallelFromBoxes, call.boxes_per_image + 1),
                               divide_up(call.batch, kMaxTasks));
  for_each_range(executor, call.batch, grain, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      Walk<kLevel>(call, image, call.batch == 1 ? &executor : nullptr).run();
    }
  });
}

}  // namespace

void fixed_nms(const FixedNmsCall& call, const Executor& executor) {
  visit_level([&](auto level) { run_tasks<decltype(level)::value>(call, executor); });
}

}  // namespace opgraft::cpu
