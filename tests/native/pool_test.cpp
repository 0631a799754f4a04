// Sixteen callers share the thread pool. Meant for ThreadSanitizer.
#include <random>
#include <thread>
#include <vector>

#include "core/node.h"
#include "cpu/thread_pool.h"
#include "expect.h"
#include "operators/list.h"

using namespace opgraft;

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 10;
  constexpr int64_t kRois = 24, kSide = 64;
  std::mt19937 random(0);
  std::vector<float> rois(4 * kRois), masks(kSide * kSide), x(100000);
  for (auto* values : {&rois, &masks, &x}) {
    for (float& value : *values) value = static_cast<float>(random() % 6400) / 100;
  }
  std::vector<int32_t> zeros(kRois);
  const Node crops(find_operator("MaskTarget"), {{"num_classes", Integers{0}}});
  const Node relu(find_operator("ThresholdedReluEx"),
                  {{"threshold", Reals{30}}, {"value", Reals{-1}}});

  const auto compute = [&](int threads) {
    std::vector<float> out(2 * kRois * 28 * 28 + x.size());
    const auto run = [&](const Node& node, Tensors inputs, float* memory) {
      Call call = node.plan(std::move(inputs));
      for (TensorInfo& output : call.outputs) {
        output.data = memory;
        memory += element_count("an output", output.shape);
      }
      node.kernels().run_on_cpu(call, cpu::PoolExecutor(threads));
      return memory;
    };
    const TensorInfo indices{DataType::kInt32, {1, kRois}, zeros.data()};
    float* const rest = run(crops,
                            {{DataType::kFloat32, {1, kRois, 4}, rois.data()},
                             {DataType::kFloat32, {1, 1, kSide, kSide}, masks.data()},
                             indices,
                             indices},
                            out.data());
    run(relu, {{DataType::kFloat32, {static_cast<int64_t>(x.size())}, x.data()}}, rest);
    return out;
  };

  const std::vector<float> alone = compute(1);
  std::vector<std::thread> callers;
  for (int i = 0; i < 16; ++i) {
    callers.emplace_back([&] {
      for (int round = 0; round < rounds; ++round) EXPECT(compute(0) == alone);
    });
  }
  for (std::thread& caller : callers) caller.join();
  // With the pool to itself, a caller is sure to get its workers.
  for (int round = 0; round < 10 * rounds; ++round) EXPECT(compute(0) == alone);
}
