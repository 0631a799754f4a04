// The two kinds of task.
//
// Winograd's F(4×4, 3×3) gets a tile of 4×4 outputs from 36 products for each pair of channels,
// where the plain sum takes 144. Tiles and filters are each transformed to 36 points. At each
// point, a matrix product sums over the channels, and the 36 sums are transformed back.
#pragma once

#include "cpu/levels.h"
#include "operators/winograd_conv/call.h"

namespace opgraft::cpu {

inline constexpr int kTileSide = 4;
inline constexpr int kPatchSide = kTileSide + 2;  // the inputs that a tile reads
inline constexpr int kPoints = kPatchSide * kPatchSide;

// The input channels are padded with zeros to whole groups, and the output's to whole bands.
inline constexpr int kGroupChannels = kCacheLine / sizeof(float);
inline constexpr int kBandChannels = 64;

// This many tiles share each load of a filter, in registers.
inline constexpr int kTilesAtOnce = 6;
// And this many share it in the cache. With more, their own points are read from farther away.
inline constexpr int kMostTiles = 16 * kTilesAtOnce;

// Tiles are numbered along the rows, through all of the images.
struct TileJob {
  int64_t first_tile;
  int32_t tiles;
  int64_t first_band;
  int64_t end_band;
};

// Writes its part of `filters`, which is aligned to a cache line.
template <Level kLevel>
void transform_filters(const WinogradCall& call, int64_t band, int64_t group, float* filters);

template <Level kLevel>
size_t tile_scratch_bytes(const WinogradCall& call);

// `scratch` is aligned to a cache line. Sets `not_finite` of each image with such an output.
template <Level kLevel>
void run_tile_job(const WinogradCall& call, const TileJob& job, const float* filters, void* scratch,
                  uint8_t* not_finite);

}  // namespace opgraft::cpu
