#include "cuda/launch.cuh"
#include "operators/thresholded_relu/call.h"

namespace opgraft::cuda {
namespace {

constexpr int kPackBytes = sizeof(uint4);
// Independent loads per thread, to keep enough bytes in flight to saturate memory.
constexpr int kPacksPerThread = 4;
constexpr int kPacksPerBlock = kPacksPerThread * kThreads;

template <typename T>
constexpr int kPackLength = kPackBytes / sizeof(T);

template <typename T>
struct Pack {
  T items[kPackLength<T>];
};

template <typename T>
struct Selection {
  const T* x;
  const T* kept;
  T* out;
  int64_t count;
  int64_t head;   // elements before `out` is 16-byte aligned
  int64_t packs;  // whole packs after the head
  T threshold;
  T value;

  __device__ __forceinline__ T select(T tested, T passed) const {
    return widen(tested) > widen(threshold) ? passed : value;
  }
};

template <bool kAligned, typename T>
__device__ __forceinline__ Pack<T> load_pack(const T* from) {
  Pack<T> pack;
  if constexpr (kAligned) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    memcpy(&pack, &bits, sizeof pack);
  } else {
#pragma unroll
    for (int i = 0; i < kPackLength<T>; ++i) pack.items[i] = from[i];
  }
  return pack;
}

// kAligned: the inputs are aligned wherever `out` is. kGradient: `kept` is not x.
template <typename T, bool kAligned, bool kGradient>
__global__ void __launch_bounds__(kThreads) thresholded_relu_kernel(const Selection<T> job) {
  constexpr int kLength = kPackLength<T>;
  const int64_t first = block_number() * kPacksPerBlock + threadIdx.x;
  // All loads come first: `out` may be an input, so the compiler cannot move them up itself.
  Pack<T> x[kPacksPerThread] = {}, kept[kPacksPerThread] = {};
#pragma unroll
  for (int turn = 0; turn < kPacksPerThread; ++turn) {
    if (const int64_t pack = first + turn * kThreads; pack < job.packs) {
      x[turn] = load_pack<kAligned>(job.x + job.head + pack * kLength);
      kept[turn] = kGradient ? load_pack<kAligned>(job.kept + job.head + pack * kLength) : x[turn];
    }
  }
#pragma unroll
  for (int turn = 0; turn < kPacksPerThread; ++turn) {
    if (const int64_t pack = first + turn * kThreads; pack < job.packs) {
      Pack<T> result;
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        result.items[i] = job.select(x[turn].items[i], kept[turn].items[i]);
      }
      uint4 bits;
      memcpy(&bits, &result, sizeof bits);
      // The intrinsic is a plain store that the compiler cannot split.
      __stwb(reinterpret_cast<uint4*>(job.out + job.head) + pack, bits);
    }
  }
  // The head and the tail are each shorter than a pack.
  if (block_number() == 0) {
    const int64_t at = threadIdx.x + (threadIdx.x < job.head ? 0 : job.packs * kLength);
    if (at < job.count) job.out[at] = job.select(job.x[at], job.kept[at]);
  }
}

uintptr_t misalignment(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kPackBytes;
}

template <typename T>
cudaError_t launch_selection(const ThresholdedReluCall& call, cudaStream_t stream) {
  const uintptr_t offset = misalignment(call.out);
  const int64_t head = smaller<int64_t>((kPackBytes - offset) % kPackBytes / sizeof(T), call.count);
  const Selection<T> job{static_cast<const T*>(call.x),
                         static_cast<const T*>(call.kept),
                         static_cast<T*>(call.out),
                         call.count,
                         head,
                         (call.count - head) / kPackLength<T>,
                         round_to<T>(call.threshold),
                         round_to<T>(call.value)};
  const bool aligned = misalignment(call.x) == offset && misalignment(call.kept) == offset;
  const bool gradient = call.kept != call.x;
  void (*const kernels[2][2])(Selection<T>) = {
      {thresholded_relu_kernel<T, false, false>, thresholded_relu_kernel<T, false, true>},
      {thresholded_relu_kernel<T, true, false>, thresholded_relu_kernel<T, true, true>}};
  const int64_t blocks = larger<int64_t>(divide_up<int64_t>(job.packs, kPacksPerBlock), 1);
  return launch(kernels[aligned][gradient], blocks, stream, job);
}

}  // namespace

cudaError_t thresholded_relu(const ThresholdedReluCall& call, cudaStream_t stream) {
  if (call.count == 0) return cudaSuccess;
  return visit_float_type(
      call.type, [&](auto element) { return launch_selection<decltype(element)>(call, stream); });
}

}  // namespace opgraft::cuda
