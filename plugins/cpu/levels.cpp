#include "cpu/levels.h"

#include <cstdlib>

#include "core/error.h"

namespace opgraft::cpu {
namespace {

Level choose_level() {
  const std::vector<std::string> levels = supported_levels();
  const char* forced = std::getenv("OPGRAFT_CPU_LEVEL");
  if (!forced || !*forced) return static_cast<Level>(levels.size() - 1);
  std::string names;
  for (size_t i = 0; i < levels.size(); ++i) {
    if (levels[i] == forced) return static_cast<Level>(i);
    names += (names.empty() ? "" : ", ") + levels[i];
  }
  refuse("OPGRAFT_CPU_LEVEL must be a level that this CPU has (", names, "), got '", forced,
         "'; unset it to use the fastest");
}

}  // namespace

std::vector<std::string> supported_levels() {
  std::vector<std::string> levels = {"portable"};
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  levels.emplace_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.emplace_back("avx512");
  }
#endif
  return levels;
}

Level active_level() {
  static const Level level = choose_level();
  return level;
}

}  // namespace opgraft::cpu
