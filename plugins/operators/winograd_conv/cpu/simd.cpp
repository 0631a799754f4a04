// WinogradConv's tasks, at one level.
//
// Transformed filters lie by band, point, panel and input channel, the order in which they are
// read.
#include "cpu/scratch.h"
#include "operators/winograd_conv/cpu/planes.h"
#include "operators/winograd_conv/cpu/product.h"
#include "operators/winograd_conv/cpu/transforms.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {
namespace {

constexpr int kTaps = 9;
// A row of pixels under the longest run, with room for whole squares of vectors.
constexpr int kStripRow = kMostTiles * kTileSide + 2 * kLanes + 1;

int padded_channels(const WinogradCall& call) {
  return static_cast<int>(divide_up<int64_t>(call.in_channels, kGroupChannels)) * kGroupChannels;
}

int lanes_in_use(int64_t channels, int64_t first) {
  return static_cast<int>(clamped<int64_t>(channels - first, 0, kLanes));
}

// Tiles of a job that lie side by side.
struct Run {
  int64_t image;
  int64_t top;  // in pixels
  int64_t left;
  int first;  // among the job's
  int tiles;
};

class Tiles {
 public:
  Tiles(const WinogradCall& call, void* scratch)
      : call_(call),
        plane_(call.height * call.width),
        vectors_(padded_channels(call) / kLanes),
        point_step_(vectors_ * kTileRow + kLineVectors),
        parts_(scratch),
        points_(parts_.take<Floats>(kPoints * point_step_)),
        sums_(parts_.take<Floats>(kBandVectors * kSumsStep)),
        strip_(parts_.take<Floats>(kPatchSide * kStripRow)) {}

  size_t scratch_bytes() const { return parts_.bytes(); }

  void compute(const TileJob& job, const Floats* filters, uint8_t* not_finite) {
    find_runs(job);
    memset(strip_, 0, kPatchSide * kStripRow * sizeof(Floats));
    for (int vector = 0; vector < vectors_; ++vector) {
      for (int i = 0; i < run_count_; ++i) read(runs_[i], vector);
      pad(job.tiles, vector);
    }
    const int64_t panel_step = int64_t{vectors_} * kLanes * kPanelVectors;
    filters += job.first_band * kPoints * vectors_ * kBandChannels;
    for (int64_t band = job.first_band; band < job.end_band; ++band) {
      for (int point = 0; point < kPoints; ++point) {
        for (int i = 0; i < kBandVectors; i += kPanelVectors, filters += panel_step) {
          multiply_panel(points_ + point * point_step_, job.tiles, filters, vectors_,
                         sums_ + i * kSumsStep + point * kTileRow);
        }
      }
      for (int vector = 0; vector < kBandVectors; ++vector) {
        const int64_t channel = band * kBandChannels + vector * kLanes;
        if (channel >= call_.out_channels) break;
        for (int i = 0; i < run_count_; ++i) {
          const bool finite = write(runs_[i], sums_ + vector * kSumsStep, channel);
          if (!finite) __atomic_store_n(not_finite + runs_[i].image, 1, __ATOMIC_RELAXED);
        }
      }
    }
  }

 private:
  void find_runs(const TileJob& job) {
    const int64_t across = divide_up<int64_t>(call_.width, kTileSide);
    const int64_t down = divide_up<int64_t>(call_.height, kTileSide);
    for (int done = 0; done < job.tiles;) {
      const int64_t row = (job.first_tile + done) / across;
      const int64_t column = (job.first_tile + done) % across;
      const auto tiles = static_cast<int>(smaller<int64_t>(across - column, job.tiles - done));
      runs_[run_count_++] = {row / down, row % down * kTileSide, column * kTileSide, done, tiles};
      done += tiles;
    }
  }

  void read(const Run& run, int vector) const {
    const int planes = lanes_in_use(call_.in_channels, vector * kLanes);
    const int side = run.tiles * kTileSide + 2, margin = run.left == 0;
    const int64_t left = run.left - 1 + margin;
    const auto inside = static_cast<int>(smaller<int64_t>(side - margin, call_.width - left));
    const int64_t start = (run.image * call_.in_channels + vector * kLanes) * plane_ + left;
    for (int i = 0; i < kPatchSide; ++i) {
      Floats* const row = strip_ + i * kStripRow;
      int filled = 0;
      if (const int64_t y = run.top - 1 + i; planes && y >= 0 && y < call_.height) {
        row[0] = Floats{};
        read_planes(call_.x + start + y * call_.width, plane_, planes, inside, row + margin);
        filled = margin + inside;
      }
      for (int x = filled; x < side; ++x) row[x] = Floats{};
    }
    for (int tile = 0; tile < run.tiles; ++tile) {
      transform_square<pixels_to_points, kPatchSide, kPatchSide>(
          strip_ + tile * kTileSide, {kStripRow, 1}, points_ + vector * kTileRow + run.first + tile,
          {kPatchSide * point_step_, point_step_});
    }
  }

  // The product takes whole rounds of tiles, and leftover subnormals would slow it down.
  void pad(int tiles, int vector) const {
    for (; tiles % kTilesAtOnce; ++tiles) {
      for (int point = 0; point < kPoints; ++point) {
        points_[point * point_step_ + vector * kTileRow + tiles] = Floats{};
      }
    }
  }

  // Returns whether every output was finite before the Relu.
  bool write(const Run& run, const Floats* sums, int64_t channel) const {
    const int planes = lanes_in_use(call_.out_channels, channel);
    const Floats bias = load_first(call_.bias + channel, planes);
    const Floats least = splat<Floats>(call_.relu ? 0 : -INFINITY);
    Floats zeros[kTileSide] = {};  // or NaN, after a value that is not finite
    for (int tile = 0; tile < run.tiles; ++tile) {
      Floats pixels[kTileSide * kTileSide];
      transform_square<points_to_pixels, kPatchSide, kTileSide>(
          sums + run.first + tile, {kPatchSide * kTileRow, kTileRow}, pixels, {kTileSide, 1});
#pragma GCC unroll 16
      for (int i = 0; i < kTileSide * kTileSide; ++i) {
        const Floats value = pixels[i] + bias;
        zeros[i % kTileSide] += value * 0;
        strip_[i / kTileSide * kStripRow + tile * kTileSide + i % kTileSide] =
            value < least ? least : value;  // which keeps NaN
      }
    }
    const auto inside =
        static_cast<int>(smaller<int64_t>(run.tiles * kTileSide, call_.width - run.left));
    float* const start = call_.y + (run.image * call_.out_channels + channel) * plane_ + run.left;
    for (int i = 0; i < kTileSide && run.top + i < call_.height; ++i) {
      write_planes(strip_ + i * kStripRow, inside, start + (run.top + i) * call_.width, plane_,
                   planes);
    }
    return !true_lanes(zeros[0] + zeros[1] + zeros[2] + zeros[3] != 0);
  }

  const WinogradCall& call_;
  int64_t plane_;
  int vectors_;  // of input channels
  int64_t point_step_;
  ScratchParts parts_;
  Floats* points_;  // by point, vector of channels and tile
  Floats* sums_;    // of one band: by vector of channels, point and tile
  Floats* strip_;   // the pixels of one run
  Run runs_[kMostTiles];
  int run_count_ = 0;
};

}  // namespace
}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
void transform_filters(const WinogradCall& call, int64_t band, int64_t group, float* filters) {
  using namespace OPGRAFT_LEVEL;
  const int64_t channels = padded_channels(call), first = group * kGroupChannels;
  const auto values = static_cast<int>(smaller<int64_t>(call.in_channels - first, kGroupChannels));
  const int64_t point_step = channels * kBandVectors, filter_step = call.in_channels * kTaps;
  Floats* const start = reinterpret_cast<Floats*>(filters) + band * kPoints * point_step;
  for (int panel = 0; panel < kBandVectors; panel += kPanelVectors) {
    Floats taps[kPanelVectors][kGroupChannels * kTaps] = {};
    for (int i = 0; i < kPanelVectors; ++i) {
      const int64_t output = band * kBandChannels + (panel + i) * kLanes;
      if (const int planes = lanes_in_use(call.out_channels, output)) {
        read_planes(call.weights + output * filter_step + first * kTaps, filter_step, planes,
                    values * kTaps, taps[i]);
      }
    }
    Floats* to = start + panel * channels + first * kPanelVectors;
    for (int channel = 0; channel < kGroupChannels; ++channel) {
      for (int i = 0; i < kPanelVectors; ++i) {
        transform_square<filter_to_points, 3, kPatchSide>(taps[i] + channel * kTaps, {3, 1}, to++,
                                                          {kPatchSide * point_step, point_step});
      }
    }
  }
}

template <Level>
size_t tile_scratch_bytes(const WinogradCall& call) {
  return OPGRAFT_LEVEL::Tiles(call, nullptr).scratch_bytes();
}

template <Level>
void run_tile_job(const WinogradCall& call, const TileJob& job, const float* filters, void* scratch,
                  uint8_t* not_finite) {
  using namespace OPGRAFT_LEVEL;
  Tiles(call, scratch).compute(job, reinterpret_cast<const Floats*>(filters), not_finite);
}

template void transform_filters<Level::OPGRAFT_LEVEL>(const WinogradCall&, int64_t, int64_t,
                                                      float*);
template size_t tile_scratch_bytes<Level::OPGRAFT_LEVEL>(const WinogradCall&);
template void run_tile_job<Level::OPGRAFT_LEVEL>(const WinogradCall&, const TileJob&, const float*,
                                                 void*, uint8_t*);

}  // namespace opgraft::cpu
