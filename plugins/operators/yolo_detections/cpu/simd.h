// The pass over a head's scores, which is compiled once per instruction set.
#pragma once

#include "cpu/levels.h"
#include "operators/yolo_detections/call.h"

namespace opgraft::cpu {

inline constexpr int32_t kBoxesPerBlock = 1024;

// A box whose best class is above the threshold. The first of equal classes wins. NaN never does.
struct ScoredBox {
  int32_t index;
  int32_t label;
  float score;
};

// Looks at `count` boxes of an image, at most a block, from `first` on. Returns how many it found.
template <Level kLevel>
int32_t find_scored_boxes(const YoloCall& call, const float* image, int32_t first, int32_t count,
                          ScoredBox* found);

}  // namespace opgraft::cpu
