// The instruction-set levels. Each operator's simd.cpp is compiled once for each, with
// OPGRAFT_LEVEL as its name, and instantiates its templates for that level alone.
#pragma once

#include <cstddef>
#include <string>
#include <type_traits>
#include <vector>

namespace opgraft::cpu {

inline constexpr size_t kCacheLine = 64;

enum class Level { portable, avx2, avx512 };

// The levels that this CPU can run, slowest first.
std::vector<std::string> supported_levels();

// The fastest level, or the one that OPGRAFT_CPU_LEVEL names. Chosen once.
Level active_level();

// Calls `visit` with the active level as a constant, for use as a template argument.
template <typename Visitor>
void visit_level(Visitor visit) {
  [[maybe_unused]] const Level level = active_level();
#ifdef __x86_64__
  if (level == Level::avx512) return visit(std::integral_constant<Level, Level::avx512>{});
  if (level == Level::avx2) return visit(std::integral_constant<Level, Level::avx2>{});
#endif
  visit(std::integral_constant<Level, Level::portable>{});
}

}  // namespace opgraft::cpu
