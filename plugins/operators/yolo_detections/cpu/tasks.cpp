// The threads share an image's boxes. Only those above the threshold are decoded and go to NMS.
#include <algorithm>
#include <vector>

#include "cpu/executor.h"
#include "cpu/scratch.h"
#include "operators/fixed_nms/rules.h"
#include "operators/yolo_detections/cpu/simd.h"

namespace opgraft::cpu {
namespace {

// One image's boxes that are above the threshold, in the head's order.
struct Candidates {
  std::vector<float> boxes;
  std::vector<float> scores;
  std::vector<int32_t> labels;
};

void decode(const YoloCall& call, const float* image, const ScoredBox& scored, Candidates& into) {
  const int64_t step = call.boxes_first ? 1 : call.boxes_per_image;
  const float* box = image + int64_t{scored.index} * (call.boxes_first ? call.numbers_per_box : 1);
  const float x = box[0], half_width = rounded_product(box[2 * step], 0.5f);
  const float y = box[step], half_height = rounded_product(box[3 * step], 0.5f);
  into.boxes.insert(into.boxes.end(),
                    {x - half_width, y - half_height, x + half_width, y + half_height});
  into.scores.push_back(scored.score);
  into.labels.push_back(scored.label);
}

template <Level kLevel>
Candidates find_candidates(const YoloCall& call, const float* image, const Executor& executor) {
  const Scratch scratch(sizeof(ScoredBox) * call.boxes_per_image);
  ScoredBox* const found = static_cast<ScoredBox*>(scratch.data());
  const int64_t blocks = divide_up(call.boxes_per_image, kBoxesPerBlock);
  const int64_t block_bytes = int64_t{sizeof(float)} * kBoxesPerBlock * call.numbers_per_box;
  const int64_t grain =
      larger(divide_up(kParallelFromBytes, block_bytes), divide_up(blocks, kMaxTasks));
  std::vector<int32_t> counts(blocks);
  for_each_range(executor, blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const auto first = static_cast<int32_t>(block * kBoxesPerBlock);
      const int32_t count = smaller(kBoxesPerBlock, call.boxes_per_image - first);
      counts[block] = find_scored_boxes<kLevel>(call, image, first, count, found + first);
    }
  });
  Candidates candidates;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int32_t at = 0; at < counts[block]; ++at) {
      decode(call, image, found[block * kBoxesPerBlock + at], candidates);
    }
  }
  return candidates;
}

// Returns the places of the candidates that NMS keeps, best first.
std::vector<int64_t> suppress(const YoloCall& call, const Candidates& candidates,
                              const Executor& executor) {
  const size_t total = candidates.scores.size();
  std::vector<SortKey> keys(2 * total);
  std::vector<int64_t> kept(smaller<size_t>(total, call.max_outputs));
  int64_t count = 0;
  FixedNmsCall nms{};
  nms.batch = 1;
  nms.boxes_per_image = static_cast<int32_t>(total);
  nms.max_outputs = nms.most_kept = static_cast<int32_t>(kept.size());
  nms.iou_threshold = call.iou_threshold;
  nms.rank_limit = nms::rank_of_score(call.score_threshold);
  nms.group_type = DataType::kInt32;
  nms.boxes = candidates.boxes.data();
  nms.scores = candidates.scores.data();
  nms.groups = candidates.labels.data();
  nms.indices = kept.data();
  nms.counts = &count;
  nms.keys = keys.data();
  nms.spare_keys = keys.data() + total;
  fixed_nms(nms, executor);
  kept.resize(count);
  return kept;
}

void write_rows(const YoloCall& call, int64_t image, const Candidates& candidates,
                const std::vector<int64_t>& kept) {
  const int64_t rows = call.max_outputs, first = image * rows, count = kept.size();
  const auto& [margins, frame, scale] = call.letterbox;
  float* const boxes = call.boxes + 4 * first;
  for (int64_t at = 0; at < 4 * count; ++at) {
    const float on_canvas = candidates.boxes[4 * kept[at / 4] + at % 4];
    boxes[at] = clamped((on_canvas - margins[at % 2]) / scale, 0.0f, frame[at % 2]);
  }
  std::fill(boxes + 4 * count, boxes + 4 * rows, 0.0f);
  for (int64_t row = 0; row < rows; ++row) {
    if (call.scores) call.scores[first + row] = row < count ? candidates.scores[kept[row]] : 0;
    if (call.labels) call.labels[first + row] = row < count ? candidates.labels[kept[row]] : 0;
  }
  if (call.counts) call.counts[image] = count;
}

}  // namespace

void yolo_detections(const YoloCall& call, const Executor& executor) {
  visit_level([&](auto level) {
    for (int64_t image = 0; image < call.batch; ++image) {
      const float* const head = call.head + image * call.boxes_per_image * call.numbers_per_box;
      const Candidates candidates = find_candidates<decltype(level)::value>(call, head, executor);
      write_rows(call, image, candidates, suppress(call, candidates, executor));
    }
  });
}

}  // namespace opgraft::cpu
