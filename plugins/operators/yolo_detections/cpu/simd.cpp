// Few boxes are above the threshold. So the pass runs at the speed of the memory, and finds only
// the best scores. A label is looked for where one is needed.
#include "operators/yolo_detections/cpu/simd.h"

#include "cpu/vector.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {
namespace {

constexpr int kClassesPerPass = 8;

// Raises the best scores to those of `kRows` classes, and notes the first of these where one won.
template <int kRows>
OPGRAFT_INLINE void raise_best(const float* x, int32_t first, int64_t step, int count, float* best,
                               int32_t* starts) {
  const auto take = [&](int at, int lanes) __attribute__((always_inline)) {
    const Floats before = load<Floats>(best + at);
    Floats value = before;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats other = load_first(x + (first + row) * step + at, lanes);
      value = other > value ? other : value;
    }
    store(best + at, value);
    store(starts + at, value > before ? splat<Ints>(first) : load<Ints>(starts + at));
  };
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) take(at, kLanes);
  if (at < count) take(at, count - at);
}

// The first class from `start` to before `end` that has this score.
OPGRAFT_INLINE int32_t find_label(const float* x, int64_t step, int32_t start, int32_t end,
                                  float score) {
  int32_t label = start;
  for (int32_t at = end - 1; at >= start; --at) label = x[at * step] == score ? at : label;
  return label;
}

// Each class is a row, and the boxes lie side by side.
OPGRAFT_INLINE int32_t search_columns(const YoloCall& call, const float* image, int32_t first,
                                      int count, ScoredBox* found) {
  const int64_t step = call.boxes_per_image;
  const int32_t classes = call.numbers_per_box - call.first_class;
  const float* const x = image + call.first_class * step + first;
  alignas(kCacheLine) float best[kBoxesPerBlock];
  alignas(kCacheLine) int32_t starts[kBoxesPerBlock];
  for (int at = 0; at < count; at += kLanes) {
    store(best + at, splat<Floats>(-INFINITY));
    store(starts + at, Ints{});
  }
  int32_t row = 0, total = 0;
  for (; row + kClassesPerPass <= classes; row += kClassesPerPass) {
    raise_best<kClassesPerPass>(x, row, step, count, best, starts);
  }
  for (; row < classes; ++row) raise_best<1>(x, row, step, count, best, starts);

  for (int at = 0; at < count; at += kLanes) {
    const int lanes = smaller(kLanes, count - at);
    Floats scores = load<Floats>(best + at);
    if (call.first_class == 5) scores *= load_first(x - step + at, lanes);
    uint32_t above = true_lanes(scores > call.score_threshold) & ((1u << lanes) - 1);
    for (; above; above &= above - 1) {
      const int lane = __builtin_ctz(above), box = at + lane;
      const int32_t end = smaller(starts[box] + kClassesPerPass, classes);
      const int32_t label = find_label(x + box, step, starts[box], end, best[box]);
      found[total++] = {first + box, label, scores[lane]};
    }
  }
  return total;
}

// Each lane gets the best of some of the scores, or minus infinity.
OPGRAFT_INLINE Floats best_by_lane(const float* x, int32_t classes) {
  Floats best = splat<Floats>(-INFINITY);
  for (int32_t at = 0; at < classes; at += kLanes) {
    Floats other = best;
    if (classes >= kLanes) other = load<Floats>(x + smaller(at, classes - kLanes));
    for (int lane = 0; classes < kLanes && lane < classes; ++lane) other[lane] = x[lane];
    best = other > best ? other : best;
  }
  return best;
}

// Each box is a row.
OPGRAFT_INLINE int32_t search_rows(const YoloCall& call, const float* image, int32_t first,
                                   int count, ScoredBox* found) {
  const int32_t classes = call.numbers_per_box - call.first_class;
  int32_t total = 0;
  for (int32_t box = first; box < first + count; ++box) {
    const float* const x = image + int64_t{box} * call.numbers_per_box + call.first_class;
    const float objectness = call.first_class == 5 ? x[-1] : 1;
    const Floats lanes = best_by_lane(x, classes);
    if (!true_lanes(lanes * objectness > call.score_threshold)) continue;
    float best = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane) best = larger(best, lanes[lane]);
    if (!(best * objectness > call.score_threshold)) continue;
    int32_t start = 0;
    while (start + kLanes < classes && !true_lanes(load<Floats>(x + start) == best))
      start += kLanes;
    const int32_t label = find_label(x, 1, start, smaller(start + kLanes, classes), best);
    found[total++] = {box, label, best * objectness};
  }
  return total;
}

}  // namespace
}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
int32_t find_scored_boxes(const YoloCall& call, const float* image, int32_t first, int32_t count,
                          ScoredBox* found) {
  using namespace OPGRAFT_LEVEL;
  return call.boxes_first ? search_rows(call, image, first, count, found)
                          : search_columns(call, image, first, count, found);
}

template int32_t find_scored_boxes<Level::OPGRAFT_LEVEL>(const YoloCall&, const float*, int32_t,
                                                         int32_t, ScoredBox*);

}  // namespace opgraft::cpu
