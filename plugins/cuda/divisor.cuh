// A GPU has no integer divider, and a 64-bit division costs it about a hundred instructions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace opgraft::cuda {

// Divides by a number that the launcher knows, with one multiplication and a shift. It is exact
// for every dividend from 0 to 2^63 - 1 (Granlund and Montgomery, 1994, theorem 4.2).
class Divisor {
 public:
  struct Result {
    int64_t quotient;
    int32_t remainder;  // whole only for a divisor below 2^31
  };

  explicit Divisor(int64_t divisor) : low_bits_(static_cast<uint32_t>(divisor)) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(divisor)) ++shift_;
    multiplier_ = static_cast<uint64_t>((__uint128_t{1} << (63 + shift_)) / divisor + 1);
  }

  __device__ __forceinline__ Result divide(int64_t dividend) const {
    const auto wide = static_cast<uint64_t>(dividend);
    const uint64_t quotient = __umul64hi(2 * wide, multiplier_) >> shift_;
    const uint32_t rest = static_cast<uint32_t>(wide) - static_cast<uint32_t>(quotient) * low_bits_;
    return {static_cast<int64_t>(quotient), static_cast<int32_t>(rest)};
  }

 private:
  uint64_t multiplier_ = 0;
  uint32_t shift_ = 0;
  uint32_t low_bits_;
};

}  // namespace opgraft::cuda
