// Tensors past 2^31 elements. Only the last tasks run, so the untouched pages cost no memory.
#include <cuda_runtime.h>
#include <sys/mman.h>

#include "cpu/kernels.h"
#include "cuda/divisor.cuh"
#include "cuda/kernels.h"
#include "expect.h"

using namespace opgraft;

namespace {

struct LastTaskOnly final : cpu::Executor {
  void run(size_t count, Task task, void* context) const override { task(context, count - 1); }
};

template <typename T>
T* reserve(int64_t count) {
  void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  EXPECT(memory != MAP_FAILED);
  return static_cast<T*>(memory);
}

void test_mask_target(bool on_cuda) {
  constexpr int64_t kRois = 35000, kMasks = 4100, kSide = 1024, kPlane = 28 * 28, kClasses = 80;
  constexpr int64_t kOutputs = kRois * kClasses * kPlane, kPixels = kMasks * kSide * kSide;
  static_assert(kOutputs > int64_t{1} << 31 && kPixels > int64_t{1} << 32);
  auto* rois = reserve<float>(4 * kRois);
  auto* masks = reserve<uint8_t>(kPixels);
  auto *matches = reserve<int64_t>(kRois), *classes = reserve<int64_t>(kRois);
  memset(masks + kPixels - kSide * kSide, 7, kSide * kSide);
  rois[4 * kRois - 2] = rois[4 * kRois - 1] = 56;
  matches[kRois - 1] = kMasks - 1;
  classes[kRois - 1] = kClasses;

  MaskTargetOptions options;
  options.num_classes = kClasses;
  const void* const data[] = {rois, masks, matches, classes};
  const TensorInfo indices{DataType::kInt64, {1, kRois}};
  MaskTargetCall call = make_mask_target_call(options,
                                              {{{DataType::kFloat32, {1, kRois, 4}},
                                                {DataType::kUInt8, {1, kMasks, kSide, kSide}},
                                                indices,
                                                indices}},
                                              data);
  call.targets = reserve<float>(kOutputs);
  call.weights = reserve<float>(kOutputs);
  if (on_cuda) {
    // The weights' blocks follow the crops', so only a call without them ends in the last crop.
    MaskTargetCall crops = call;
    crops.weights = nullptr;
    EXPECT(cuda::mask_target(crops, nullptr) == cudaSuccess);
    EXPECT(cuda::mask_target(call, nullptr) == cudaSuccess);
  } else {
    cpu::mask_target(call, LastTaskOnly());
  }
  for (int64_t back = 1; back <= kClasses * kPlane; ++back) {
    EXPECT(call.targets[kOutputs - back] == 7);
    EXPECT(call.weights[kOutputs - back] == (back <= kPlane));
  }
}

void test_thresholded_relu(bool on_cuda) {
  constexpr int64_t kCount = (int64_t{1} << 32) + 4096;
  auto* x = reserve<Float16>(kCount);
  x[kCount - 1] = round_to<Float16>(3);
  const auto call = make_thresholded_relu_call({1, -2}, {DataType::kFloat16, {kCount}}, x, x);
  if (on_cuda) {
    EXPECT(cuda::thresholded_relu(call, nullptr) == cudaSuccess);
  } else {
    cpu::thresholded_relu(call, LastTaskOnly());
  }
  EXPECT(widen(x[kCount - 1]) == 3);
  for (int64_t back = 2; back <= 4096; ++back) EXPECT(widen(x[kCount - back]) == -2);
}

void test_divisor() {
  constexpr int64_t kEdges[] = {
      1, 3, 7, 784, INT32_MAX, int64_t{1} << 32, int64_t{1} << 62, INT64_MAX - 1};
  for (const int64_t edge : kEdges) {
    for (const int64_t divisor : {edge, edge + 1}) {
      const cuda::Divisor by(divisor);
      const int64_t last_multiple = INT64_MAX / divisor * divisor;
      for (const int64_t dividend :
           {int64_t{0}, divisor - 1, divisor, last_multiple - 1, last_multiple, INT64_MAX}) {
        EXPECT(by.divide(dividend).quotient == dividend / divisor);
        EXPECT(divisor > INT32_MAX || by.divide(dividend).remainder == dividend % divisor);
      }
    }
  }
}

}  // namespace

int main() {
  test_divisor();
  emulation::settings.last_blocks_only = 32;
  for (const bool on_cuda : {false, true}) {
    test_mask_target(on_cuda);
    test_thresholded_relu(on_cuda);
  }
}
