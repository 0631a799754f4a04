// The searches for one best value, which are compiled once per instruction set.
//
// They pass over NaN. They give the place -1 where no value is above minus infinity.
#pragma once

#include "cpu/levels.h"

namespace opgraft::cpu {

inline constexpr int kMostColumns = 1024;

// For each of `columns` lists that lie side by side, with `step` from one entry to the next.
// `places` has room for kMostColumns.
template <Level kLevel>
void best_of_columns(const float* x, int32_t length, int64_t step, int columns, int32_t* places);

template <Level kLevel>
int32_t best_of_row(const float* x, int32_t length);

}  // namespace opgraft::cpu
