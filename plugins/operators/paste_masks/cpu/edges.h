// Finds where a pasted binary mask changes down each column, without making its pixels.
//
// Between two rows of cells a column's value only rises or only falls, also after rounding. So it
// crosses the threshold at most once there, and the first and last pixel tell whether it does.
#pragma once

#include "operators/paste_masks/cpu/stretch.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {

class EdgeFinder {
 public:
  EdgeFinder(const PasteMasksCall& call, int64_t index, ScratchParts& scratch)
      : call_(call),
        index_(index),
        rows_(Placement::of_rows(call, index)),
        columns_(Placement::of_columns(call, index)),
        stretched_(call, scratch),
        blank_(0 >= call.threshold ? -1 : 0) {
    const int32_t height = larger(rows_.end - rows_.begin, 0);
    padded_ = divide_up(larger(columns_.end - columns_.begin, 0), kPasteGroup) * kPasteGroup;
    fractions_ = scratch.take<float>(height);
    above_ = scratch.take<int32_t>(padded_);
    edges_.room = smaller(height, 2 * (call.mask_height + 2 * kPasteBorder)) + 1;
    edges_.counts = scratch.take<int32_t>(padded_);
    edges_.rows = scratch.take<int32_t>(int64_t{padded_} * edges_.room);
  }

  ColumnEdges find() {
    if (rows_.empty() || columns_.empty()) return edges_;
    stretched_.start(index_, columns_);
    for (int32_t x = 0; x < padded_; x += kLanes) {
      store(above_ + x, splat<Ints>(blank_));
      store(edges_.counts + x, Ints{});
    }
    for (int32_t top = rows_.begin; top < rows_.end;) {
      const int32_t cell = rows_.tap(static_cast<float>(top)).cell;
      int32_t count = 0;
      for (; top + count < rows_.end; ++count) {
        const PasteTap tap = rows_.tap(static_cast<float>(top + count));
        if (tap.cell != cell) break;
        fractions_[count] = tap.fraction;
      }
      scan(stretched_.around(cell), top, count);
      top += count;
    }
    for (int32_t x = 0; x < padded_; x += kLanes) {
      note(x, load<Ints>(above_ + x) != blank_, splat<Ints>(rows_.end));
    }
    edges_.first_column = stretched_.begin;
    edges_.columns = stretched_.count;
    return edges_;
  }

 private:
  // The `count` rows of pixels from `top` lie between the same two rows of cells.
  void scan(StretchedRows::Pair cells, int32_t top, int32_t count) {
    const Floats threshold = splat<Floats>(call_.threshold);
    for (int32_t x = 0; x < padded_; x += kLanes) {
      const Floats upper = load<Floats>(cells.upper + x), lower = load<Floats>(cells.lower + x);
      const auto flags = [&](int32_t row) -> Ints {
        return blend(upper, lower, splat<Floats>(fractions_[row])) >= threshold;
      };
      const Ints first = flags(0), last = flags(count - 1);
      note(x, first != load<Ints>(above_ + x), splat<Ints>(top));
      store(above_ + x, last);
      if (!true_lanes(first != last)) continue;
      Ints crossing = splat<Ints>(top + 1);
      for (int32_t row = 1; row < count - 1; ++row) crossing -= flags(row) == first;
      note(x, first != last, crossing);
    }
  }

  OPGRAFT_INLINE void note(int32_t x, Ints changed, Ints rows) {
    for (uint32_t lanes = true_lanes(changed); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      edges_.rows[int64_t{x + lane} * edges_.room + edges_.counts[x + lane]++] = rows[lane];
    }
  }

  const PasteMasksCall& call_;
  const int64_t index_;
  const Placement rows_;
  const Placement columns_;
  StretchedRows stretched_;
  const int32_t blank_;  // the flag of a pixel that the mask does not reach
  int32_t padded_;       // the box's columns, in whole groups
  float* fractions_;
  int32_t* above_;  // each column's flag in the last row seen
  ColumnEdges edges_{};
};

}  // namespace opgraft::cpu::OPGRAFT_LEVEL
