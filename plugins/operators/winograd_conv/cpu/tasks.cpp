// Splits a call into tasks: first to transform the filters, then to compute blocks of tiles.
//
// The filters are transformed in every call. Keeping them would take four times the weights'
// memory, to save a few percent.
#include <thread>

#include "cpu/executor.h"
#include "cpu/scratch.h"
#include "operators/gemm_conv/call.h"
#include "operators/winograd_conv/cpu/job.h"

namespace opgraft::cpu {
namespace {

// With fewer tiles, transforming the filters takes longer than the plain sum.
constexpr int64_t kFewestTiles = 24;

int64_t tiles_of(const WinogradCall& call) {
  return call.batch * divide_up<int64_t>(call.height, kTileSide) *
         divide_up<int64_t>(call.width, kTileSide);
}

int64_t groups_of(const WinogradCall& call) {
  return divide_up<int64_t>(call.in_channels, kGroupChannels);
}

int64_t bands_of(const WinogradCall& call) {
  return divide_up<int64_t>(call.out_channels, kBandChannels);
}

int64_t cores() {
  static const int64_t count = larger<int64_t>(std::thread::hardware_concurrency(), 1);
  return count;
}

// Blocks come in multiples of the cores, as long as each has enough tiles to share the filters.
int64_t tiles_per_block(int64_t tiles) {
  const int64_t fewest = divide_up<int64_t>(tiles, kMostTiles);
  const int64_t even = smaller(divide_up(fewest, cores()) * cores(), tiles / (kMostTiles / 3));
  return divide_up(divide_up<int64_t>(tiles, kTilesAtOnce), larger(even, fewest)) * kTilesAtOnce;
}

// A small map has too few tiles for a large machine. Its tasks then take some of the bands each,
// at the price of transforming the same tiles again.
int64_t bands_per_task(int64_t bands, int64_t blocks) {
  return divide_up(bands, divide_up(cores(), blocks));
}

void plain_sum(const WinogradCall& call, int64_t first_image, int64_t images,
               const Executor& executor) {
  const int64_t skipped = first_image * call.height * call.width;
  gemm_conv({images,
             call.in_channels,
             call.out_channels,
             {call.height, 3, 1, 1, call.height},
             {call.width, 3, 1, 1, call.width},
             call.relu,
             call.x + skipped * call.in_channels,
             call.weights,
             call.bias,
             nullptr,
             call.y + skipped * call.out_channels},
            executor);
}

}  // namespace

size_t winograd_workspace_bytes(const WinogradCall& call) {
  if (tiles_of(call) < kFewestTiles) return 0;
  const int64_t pairs = groups_of(call) * kGroupChannels * bands_of(call) * kBandChannels;
  return pairs * kPoints * sizeof(float) + kCacheLine;
}

void winograd_conv(const WinogradCall& call, void* workspace, const Executor& executor) {
  const int64_t tiles = tiles_of(call);
  if (tiles < kFewestTiles) return plain_sum(call, 0, call.batch, executor);
  float* const filters = static_cast<float*>(next_cache_line(workspace));
  const int64_t groups = groups_of(call), bands = bands_of(call);
  const int64_t step = tiles_per_block(tiles), blocks = divide_up(tiles, step);
  const int64_t band_step = bands_per_task(bands, blocks), parts = divide_up(bands, band_step);
  std::vector<uint8_t> not_finite(call.batch);

  visit_level([&](auto level) {
    constexpr Level kLevel = decltype(level)::value;
    for_each_range(executor, bands * groups, 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        transform_filters<kLevel>(call, i / groups, i % groups, filters);
      }
    });
    for_each_range(executor, blocks * parts, 1, [&](int64_t task, int64_t) {
      const int64_t first = task / parts * step, band = task % parts * band_step;
      const TileJob job{first, static_cast<int32_t>(smaller(step, tiles - first)), band,
                        smaller(band + band_step, bands)};
      run_tile_job<kLevel>(call, job, filters, Scratch(tile_scratch_bytes<kLevel>(call)).data(),
                           not_finite.data());
    });
  });
  // A NaN or an infinity spreads over its whole tile, and a huge value may overflow in it.
  for (int64_t image = 0; image < call.batch; ++image) {
    if (not_finite[image]) plain_sum(call, image, 1, executor);
  }
}

}  // namespace opgraft::cpu
