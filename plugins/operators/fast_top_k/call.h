// What FastTopK's kernel gets: the k largest values along one axis, with their places.
//
// They come in falling order, the lower place first among equals, and NaN last.
#pragma once

#include <cstdint>

#include "core/operator.h"

namespace opgraft {

// x is (outer, length, inner), and the results are (outer, k, inner).
struct TopKCall {
  int64_t outer;
  int64_t inner;
  int32_t length;
  int32_t k;  // from 1 to `length`
  const float* x;
  float* values;
  int64_t* indices;
};

namespace cpu {
void fast_top_k(const TopKCall& call, const Executor& executor);
}

}  // namespace opgraft
