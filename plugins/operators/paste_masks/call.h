// What PasteMasks' kernels get.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/half.h"
#include "core/operator.h"
#include "cpu/levels.h"
#include "cuda/status.h"

namespace opgraft {

struct PasteMasksCall {
  bool whole_pixels;  // torchvision's rule, or else Detectron2's
  float growth;       // of the box, under torchvision's rule
  float threshold;
  int64_t count;  // of masks, in all images
  int32_t mask_height;
  int32_t mask_width;
  int32_t height;
  int32_t width;
  DataType mask_type;
  DataType output_type;  // float32 holds the values, and any other type their comparison
  const void* masks;
  const float* boxes;
  void* pasted;
};

// What the kernels would get from `paste_masks`, which must be that operator.
PasteMasksCall unpack_paste_masks(const Operator& paste_masks, const Call& call);

namespace cpu {

// How the pixels that no mask reaches are written.
enum class Background {
  kCached,
  kStreamed,  // the whole output bypasses the cache
  kZeroed,    // the output is all zeros already, so they need no writing
};

// `zeroed` says that the output is all zeros to begin with.
void paste_masks(const PasteMasksCall& call, bool zeroed, const Executor& executor);

template <Level kLevel>
size_t paste_masks_scratch_bytes(const PasteMasksCall& call);

// Writes the rows [begin, end), counted through all planes. `scratch` is aligned to a cache line.
template <Level kLevel>
void paste_masks_range(const PasteMasksCall& call, int64_t begin, int64_t end,
                       Background background, void* scratch);

// The rows, in rising order, at which each column of a binary mask changes its value.
struct ColumnEdges {
  int32_t first_column;
  int32_t columns;
  int32_t room;  // for one column in `rows`
  int32_t* counts;
  int32_t* rows;
};

template <Level kLevel>
size_t column_edges_scratch_bytes(const PasteMasksCall& call, int64_t index);

// The result lies in `scratch`, which is aligned to a cache line.
template <Level kLevel>
ColumnEdges column_edges(const PasteMasksCall& call, int64_t index, void* scratch);

// Each binary mask as COCO's compressed run lengths. `call.pasted` is not used.
std::vector<std::string> run_lengths(const PasteMasksCall& call, const Executor& executor);

}  // namespace cpu

namespace cuda {
[[nodiscard]] cudaError_t paste_masks(const PasteMasksCall& call, Stream stream);
}

}  // namespace opgraft
