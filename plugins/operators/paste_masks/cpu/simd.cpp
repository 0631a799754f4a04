// PasteMasks over a range of the output's rows.
#include "operators/paste_masks/cpu/edges.h"
#include "operators/paste_masks/cpu/pixels.h"

namespace opgraft::cpu::OPGRAFT_LEVEL {

template <typename Pixel>
class Paster {
 public:
  Paster(const PasteMasksCall& call, Background background, ScratchParts& scratch)
      : call_(call),
        background_(background),
        blank_(sizeof(Pixel) == 1 && 0 >= call.threshold),
        row_bytes_(int64_t{call.width} * sizeof(Pixel)),
        band_rows_(static_cast<int32_t>(divide_up(kBandBytes, row_bytes_))),
        stretched_(call, scratch),
        band_(scratch.take<Pixel>(band_rows_ * call.width)) {}

  // Writes the rows [begin, end) of one mask's plane.
  void write(int64_t index, int32_t begin, int32_t end) {
    Pixel* const plane = static_cast<Pixel*>(call_.pasted) + index * call_.height * call_.width;
    const auto row = [&](int64_t y) { return plane + y * call_.width; };
    const Placement rows = Placement::of_rows(call_, index);
    const Placement columns = Placement::of_columns(call_, index);
    const int32_t top = larger(rows.begin, begin), bottom = smaller(rows.end, end);
    if (top >= bottom || columns.empty()) return clear(row(begin), end - begin);

    clear(row(begin), top - begin);
    stretched_.start(index, columns);
    // Streamed rows are put together in a band. Each covers the same columns, so it is cleared
    // once.
    const bool streamed = background_ == Background::kStreamed;
    if (streamed) memset(band_, blank_, smaller(band_rows_, bottom - top) * row_bytes_);
    for (int32_t y = top; y < bottom; y += band_rows_) {
      const int32_t count = smaller(band_rows_, bottom - y);
      if (!streamed) clear(row(y), count);
      draw(streamed ? band_ : row(y), rows, y, count);
      if (streamed) stream_copy(row(y), band_, count * row_bytes_);
    }
    clear(row(bottom), end - bottom);
  }

 private:
  // Small enough to stay in the first-level cache.
  static constexpr int64_t kBandBytes = 16 << 10;

  void clear(Pixel* to, int32_t rows) const {
    if (background_ == Background::kStreamed) return stream_fill(to, blank_, rows * row_bytes_);
    if (background_ == Background::kCached || blank_) memset(to, blank_, rows * row_bytes_);
  }

  void draw(Pixel* to, const Placement& rows, int32_t first, int32_t count) {
    to += stretched_.begin;
    for (int32_t i = 0; i < count; ++i) {
      if (background_ == Background::kZeroed) prefetch_row(to + i * call_.width);
      const PasteTap tap = rows.tap(static_cast<float>(first + i));
      blend_rows(to + i * call_.width, stretched_.count, stretched_.around(tap.cell), tap.fraction,
                 call_.threshold);
    }
  }

  // The hardware cannot foresee the jump from row to row. An address past the output is harmless.
  OPGRAFT_INLINE void prefetch_row(const Pixel* current) const {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(current) + 4 * row_bytes_;
    for (size_t at = 0; at < stretched_.count * sizeof(Pixel) + kCacheLine; at += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 1);
    }
  }

  const PasteMasksCall& call_;
  const Background background_;
  const uint8_t blank_;  // each byte of a pixel that the mask does not reach
  const int64_t row_bytes_;
  const int32_t band_rows_;
  StretchedRows stretched_;
  Pixel* const band_;
};

template <typename Visitor>
void with_paster(const PasteMasksCall& call, Background background, ScratchParts& scratch,
                 Visitor visit) {
  if (call.output_type == DataType::kFloat32)
    return visit(Paster<float>(call, background, scratch));
  visit(Paster<uint8_t>(call, background, scratch));
}

}  // namespace opgraft::cpu::OPGRAFT_LEVEL

namespace opgraft::cpu {

template <Level>
size_t paste_masks_scratch_bytes(const PasteMasksCall& call) {
  ScratchParts measured(nullptr);
  OPGRAFT_LEVEL::with_paster(call, Background::kStreamed, measured, [](auto) {});
  return measured.bytes();
}

template <Level>
void paste_masks_range(const PasteMasksCall& call, int64_t begin, int64_t end,
                       Background background, void* scratch) {
  ScratchParts parts(scratch);
  OPGRAFT_LEVEL::with_paster(call, background, parts, [&](auto paster) {
    for (int64_t index = begin / call.height; index * call.height < end; ++index) {
      const int64_t first = index * call.height;
      paster.write(index, static_cast<int32_t>(larger<int64_t>(begin - first, 0)),
                   static_cast<int32_t>(smaller<int64_t>(end - first, call.height)));
    }
  });
  if (background == Background::kStreamed) OPGRAFT_LEVEL::finish_streaming();
}

template <Level>
size_t column_edges_scratch_bytes(const PasteMasksCall& call, int64_t index) {
  ScratchParts measured(nullptr);
  OPGRAFT_LEVEL::EdgeFinder(call, index, measured);
  return measured.bytes();
}

template <Level>
ColumnEdges column_edges(const PasteMasksCall& call, int64_t index, void* scratch) {
  ScratchParts parts(scratch);
  return OPGRAFT_LEVEL::EdgeFinder(call, index, parts).find();
}

template size_t column_edges_scratch_bytes<Level::OPGRAFT_LEVEL>(const PasteMasksCall&, int64_t);
template ColumnEdges column_edges<Level::OPGRAFT_LEVEL>(const PasteMasksCall&, int64_t, void*);
template size_t paste_masks_scratch_bytes<Level::OPGRAFT_LEVEL>(const PasteMasksCall&);
template void paste_masks_range<Level::OPGRAFT_LEVEL>(const PasteMasksCall&, int64_t, int64_t,
                                                      Background, void*);

}  // namespace opgraft::cpu
