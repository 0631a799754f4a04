// Memory of exactly a tensor's size, so that ASan sees any access outside it.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/tensor.h"
#include "expect.h"

extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);

class Buffer {
 public:
  // Starts `offset` elements past a 256-byte boundary, filled with NaNs.
  explicit Buffer(const opgraft::TensorInfo& layout, size_t offset = 0)
      : info(layout),
        bytes(opgraft::element_count("test", layout.shape) * opgraft::element_bytes(layout.type)) {
    const size_t skipped = offset * opgraft::element_bytes(info.type);
    void* base = nullptr;
    EXPECT(posix_memalign(&base, 256, skipped + bytes) == 0);
    memory_.reset(base);
    info.data = data = static_cast<char*>(base) + skipped;
    std::memset(data, 0xff, bytes);
    if (__asan_poison_memory_region) __asan_poison_memory_region(base, skipped);
  }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  opgraft::TensorInfo info;
  size_t bytes;
  char* data;

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
};
