#include "core/tensor.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"

namespace opgraft {

std::string describe(DataType type) {
  static constexpr const char* kNames[] = {
      "an unknown type", "float32", "uint8",     "int8",       "uint16",  "int16",
      "int32",           "int64",   "string",    "bool",       "float16", "float64",
      "uint32",          "uint64",  "complex64", "complex128", "bfloat16"};
  const auto index = static_cast<size_t>(type);
  return kNames[index < std::size(kNames) ? index : 0];
}

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += (text.empty() ? "" : ", ") + (extent < 0 ? "?" : std::to_string(extent));
  }
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

int64_t element_bytes(DataType type) {
  using T = DataType;
  if (type == T::kInt64 || type == T::kFloat64) return 8;
  if (type == T::kInt32 || type == T::kFloat32) return 4;
  return type == T::kFloat16 || type == T::kBFloat16 ? 2 : 1;
}

int64_t element_count(const char* name, const Shape& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  // Zeros are left out of the product, so that no part of an empty shape overflows either.
  int64_t count = 1;
  bool empty = false;
  for (const int64_t extent : shape) {
    empty |= extent == 0;
    if (extent > 0 && (__builtin_mul_overflow(count, extent, &count) || count > kMaxElements)) {
      refuse(name, " of shape ", describe(shape), " is too large to address; split the batch");
    }
  }
  return empty ? 0 : count;
}

void check_type(const char* name, DataType type, const std::vector<DataType>& allowed) {
  if (std::find(allowed.begin(), allowed.end(), type) != allowed.end()) return;
  std::string expected;
  for (const DataType option : allowed) {
    expected += (expected.empty() ? "" : " or ") + describe(option);
  }
  refuse(name, " must be ", expected, ", got ", describe(type), "; cast it first");
}

}  // namespace opgraft
