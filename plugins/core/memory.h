// Host memory for outputs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opgraft {

// The least of what the machine, the container and the process may use.
uint64_t usable_bytes();

// Call this on a large allocation before writing to it. Mapping it in 4 KiB pages would take
// several times as long as any of our kernels.
void prefer_huge_pages(void* memory, size_t bytes);

}  // namespace opgraft
