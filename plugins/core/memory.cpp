#include "core/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>

#include "core/inline.h"

namespace opgraft {
namespace {

constexpr uint64_t kUnlimited = UINT64_MAX;

// The number that `format` finds on the first matching line.
uint64_t scan_file(const char* path, const char* format) {
  unsigned long long value = kUnlimited;
  if (FILE* file = std::fopen(path, "re")) {
    char line[256];
    while (std::fgets(line, sizeof line, file) && std::sscanf(line, format, &value) != 1) {
    }
    std::fclose(file);
  }
  return value;
}

}  // namespace

uint64_t usable_bytes() {
  const uint64_t free_kib = scan_file("/proc/meminfo", "MemAvailable: %llu");
  uint64_t bytes = free_kib == kUnlimited ? kUnlimited : free_kib << 10;
  bytes = smaller(bytes, scan_file("/sys/fs/cgroup/memory.max", "%llu"));
  bytes = smaller(bytes, scan_file("/sys/fs/cgroup/memory/memory.limit_in_bytes", "%llu"));
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) == 0) {
    bytes = smaller<uint64_t>(bytes, limit.rlim_cur);
  }
  return bytes;
}

void prefer_huge_pages(void* memory, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t head = -reinterpret_cast<uintptr_t>(memory) % page;
  if (bytes < head + page) return;
  // Only a hint, so a system that refuses it loses nothing but the speed.
  madvise(static_cast<char*>(memory) + head, (bytes - head) / page * page, MADV_HUGEPAGE);
}

}  // namespace opgraft
