#include "bindings/memory.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "core/memory.h"
#include "core/tensor.h"
#include "cpu/thread_pool.h"

namespace nb = nanobind;

namespace opgraft {
namespace {

using TypeCode = std::pair<uint8_t, uint8_t>;  // DLPack's code, and the bits of an element

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

nb::ndarray<nb::array_api> to_dlpack(uintptr_t address, const std::vector<size_t>& shape,
                                     TypeCode type, int device, nb::handle owner) {
  return {pointer(address),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          nb::dlpack::dtype{type.first, type.second, 1},
          nb::device::cuda::value,
          device};
}

// Returns the address, shape, strides and type, and what keeps the memory alive.
nb::tuple from_dlpack(const nb::ndarray<nb::ro>& array) {
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  const nb::capsule owner(new nb::ndarray<nb::ro>(array), [](void* held) noexcept {
    delete static_cast<nb::ndarray<nb::ro>*>(held);
  });
  return nb::make_tuple(reinterpret_cast<uintptr_t>(array.data()), shape, strides,
                        TypeCode{array.dtype().code, array.dtype().bits}, owner);
}

void copy(void* to, const void* from, int64_t bytes, const cpu::Executor& executor) {
  using namespace cpu;
  const int64_t grain = divide_up(bytes, kMaxTasks * kParallelFromBytes) * kParallelFromBytes;
  for_each_range(executor, bytes, grain, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                end - begin);
  });
}

}  // namespace

void bind_memory(nb::module_& module) {
  module.def("to_dlpack", to_dlpack, nb::rv_policy::reference);
  module.def("from_dlpack", from_dlpack);
  module.def("prefer_huge_pages",
             [](uintptr_t memory, size_t bytes) { prefer_huge_pages(pointer(memory), bytes); });
  module.def(
      "copy",
      [](uintptr_t to, uintptr_t from, int64_t bytes, int threads) {
        copy(pointer(to), pointer(from), bytes, cpu::PoolExecutor(threads));
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace opgraft
