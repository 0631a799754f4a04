// Shares the lists among the threads. More than one value is found as FixedNms finds candidates.
#include <cmath>

#include "cpu/executor.h"
#include "cpu/scratch.h"
#include "operators/fast_top_k/call.h"
#include "operators/fast_top_k/cpu/simd.h"
#include "operators/fixed_nms/cpu/ranking.h"

namespace opgraft::cpu {
namespace {

// One list of values, and where its results go.
struct List {
  List(const TopKCall& call, int64_t outer, int64_t inner)
      : step(call.inner),
        x(call.x + outer * call.length * step + inner),
        values(call.values + outer * call.k * step + inner),
        indices(call.indices + outer * call.k * step + inner) {}

  void put(int32_t rank, int32_t place) const {
    values[rank * step] = x[place * step];
    indices[rank * step] = place;
  }

  // The place -1 stands for the first minus infinity, or else the first NaN.
  void put_best(int32_t place, int32_t length) const {
    for (int32_t at = 0; place < 0 && at < length; ++at) place = std::isnan(x[at * step]) ? -1 : at;
    put(0, larger(place, 0));
  }

  int64_t step;
  const float* x;
  float* values;
  int64_t* indices;
};

template <typename Body>
void for_each_list(const TopKCall& call, const Executor& executor, Body body) {
  const int64_t lists = call.outer * call.inner, bytes = call.length * int64_t{sizeof(float)};
  const int64_t grain =
      larger(divide_up(kParallelFromBytes / 4, bytes), divide_up(lists, kMaxTasks));
  for_each_range(executor, lists, grain, body);
}

template <Level kLevel>
void find_several(const TopKCall& call, const Executor& executor) {
  for_each_list(call, executor, [&](int64_t begin, int64_t end) {
    const int32_t length = call.length;
    const Scratch scratch(length * (2 * sizeof(SortKey) + sizeof(float)));
    SortKey* const keys = static_cast<SortKey*>(scratch.data());
    float* const copy = reinterpret_cast<float*>(keys + int64_t{2} * length);
    for (int64_t number = begin; number < end; ++number) {
      const List list(call, number / call.inner, number % call.inner);
      for (int32_t at = 0; list.step > 1 && at < length; ++at) copy[at] = list.x[at * list.step];
      const float* const scores = list.step > 1 ? copy : list.x;
      nms::Ranking<kLevel> ranking(scores, length, nms::rank_of_score(-INFINITY) + 1, call.k, keys,
                                   keys + length);
      int32_t found = 0;
      while (found < call.k && ranking.has_more()) {
        const nms::Keys band = ranking.next_band();
        for (int32_t i = 0; i < band.count && found < call.k; ++i) {
          list.put(found++, nms::index_in(band.data[i]));
        }
      }
      for (int32_t at = 0; found < call.k; ++at) {
        if (std::isnan(scores[at])) list.put(found++, at);
      }
    }
  });
}

template <Level kLevel>
void find_best_of_rows(const TopKCall& call, const Executor& executor) {
  for_each_list(call, executor, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const List list(call, number, 0);
      list.put_best(best_of_row<kLevel>(list.x, call.length), call.length);
    }
  });
}

template <Level kLevel>
void find_best_of_columns(const TopKCall& call, const Executor& executor) {
  const int64_t blocks = divide_up<int64_t>(call.inner, kMostColumns), tasks = call.outer * blocks;
  for_each_range(executor, tasks, divide_up(tasks, kMaxTasks), [&](int64_t begin, int64_t end) {
    int32_t places[kMostColumns];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / blocks, first = task % blocks * kMostColumns;
      const auto columns = static_cast<int>(smaller<int64_t>(call.inner - first, kMostColumns));
      best_of_columns<kLevel>(List(call, outer, first).x, call.length, call.inner, columns, places);
      for (int i = 0; i < columns; ++i)
        List(call, outer, first + i).put_best(places[i], call.length);
    }
  });
}

}  // namespace

void fast_top_k(const TopKCall& call, const Executor& executor) {
  visit_level([&](auto level) {
    constexpr Level kLevel = decltype(level)::value;
    if (call.k > 1) return find_several<kLevel>(call, executor);
    if (call.inner == 1) return find_best_of_rows<kLevel>(call, executor);
    find_best_of_columns<kLevel>(call, executor);
  });
}

}  // namespace opgraft::cpu
