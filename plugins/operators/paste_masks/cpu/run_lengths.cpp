// Turns the edges of pasted masks into COCO's compressed run lengths.
#include "cpu/executor.h"
#include "cpu/scratch.h"
#include "operators/paste_masks/call.h"

namespace opgraft::cpu {
namespace {

// Fewer masks take less time than waking a thread.
constexpr int64_t kMasksPerTask = 8;

// Where the runs end, among pixels counted down the columns. The first run is of zeros.
std::vector<int64_t> run_ends(const PasteMasksCall& call, const ColumnEdges& edges) {
  std::vector<int64_t> ends;
  const int64_t pixels = int64_t{call.height} * call.width;
  const auto change_at = [&](int64_t pixel) {
    // A run may go on from the foot of one column at the top of the next.
    if (!ends.empty() && ends.back() == pixel) return ends.pop_back();
    if (pixel < pixels) ends.push_back(pixel);
  };
  if (0 >= call.threshold) change_at(0);
  for (int64_t x = 0; x < edges.columns; ++x) {
    for (int32_t i = 0; i < edges.counts[x]; ++i) {
      change_at((edges.first_column + x) * call.height + edges.rows[x * edges.room + i]);
    }
  }
  ends.push_back(pixels);
  return ends;
}

// A signed number in groups of five bits, the lowest first. A sixth bit says that more follow.
void append_number(std::string& text, int64_t number) {
  for (; number < -16 || number >= 16; number >>= 5) text += static_cast<char>('P' + (number & 31));
  text += static_cast<char>('0' + (number & 31));
}

// From the fourth run on, COCO stores the difference from the last run of the same value.
std::string compress(const std::vector<int64_t>& ends) {
  const auto length = [&](size_t run) { return ends[run] - (run ? ends[run - 1] : 0); };
  std::string text;
  for (size_t run = 0; run < ends.size(); ++run) {
    append_number(text, length(run) - (run > 2 ? length(run - 2) : 0));
  }
  return text;
}

}  // namespace

std::vector<std::string> run_lengths(const PasteMasksCall& call, const Executor& executor) {
  std::vector<std::string> encoded(call.count);
  visit_level([&](auto level) {
    constexpr Level kLevel = decltype(level)::value;
    for_each_range(executor, call.count, kMasksPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Scratch scratch(column_edges_scratch_bytes<kLevel>(call, index));
        const ColumnEdges edges = column_edges<kLevel>(call, index, scratch.data());
        encoded[index] = compress(run_ends(call, edges));
      }
    });
  });
  return encoded;
}

}  // namespace opgraft::cpu
