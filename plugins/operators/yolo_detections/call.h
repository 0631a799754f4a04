// What YoloDetections' kernel gets: a raw YOLO head, and the frame that its boxes go back to.
#pragma once

#include <cstdint>

#include "core/operator.h"

namespace opgraft {

// Where a frame lies in the network's input. Each pair is (x, y).
struct Letterbox {
  float margins[2];
  float frame[2];
  float scale;
};

// A box has its centre and size, perhaps its objectness, and a score for each class.
struct YoloCall {
  int64_t batch;
  int32_t boxes_per_image;
  int32_t numbers_per_box;
  int32_t first_class;  // 5 with objectness, and 4 without
  bool boxes_first;     // the head is (B, boxes, numbers), and not (B, numbers, boxes)
  int32_t max_outputs;
  float iou_threshold;
  float score_threshold;
  Letterbox letterbox;
  const float* head;
  float* boxes;
  float* scores;
  int64_t* labels;
  int64_t* counts;
};

namespace cpu {
void yolo_detections(const YoloCall& call, const Executor& executor);
}

}  // namespace opgraft
