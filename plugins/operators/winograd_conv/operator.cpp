// WinogradConv: its tensors, options and shapes.
#include "core/error.h"
#include "operators/gemm_conv/call.h"
#include "operators/winograd_conv/call.h"

namespace opgraft {
namespace {

enum Input { kX, kWeights, kBias };

// Far above any network's, and low enough that the workspace's size cannot overflow.
constexpr int64_t kMaxChannels = 1 << 16;

bool may_be_three(int64_t extent) { return extent < 0 || extent == 3; }

class WinogradConv final : public Operator {
 public:
  explicit WinogradConv(const Options& options) : relu_(options.integer("relu")) {}

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    const Shape& weights = inputs[kWeights].shape;
    check_convolution(inputs[kX].shape, weights, inputs[kBias].shape);
    if (!may_be_three(weights[2]) || !may_be_three(weights[3])) {
      refuse("weights must have shape (K, C, 3, 3), got ", describe(weights));
    }
    if (const int64_t channels = larger(weights[0], weights[1]); channels > kMaxChannels) {
      refuse("it takes at most ", kMaxChannels, " channels, got ", channels);
    }
    return {
        {Extent::axis(kX, 0), Extent::axis(kWeights, 0), Extent::axis(kX, 2), Extent::axis(kX, 3)}};
  }

  size_t workspace_bytes(const Call& call) const override {
    return cpu::winograd_workspace_bytes(unpack(call));
  }

  void run_on_cpu(const Call& call, const cpu::Executor& executor) const override {
    if (element_count("y", call.outputs[0].shape) == 0) return;
    cpu::winograd_conv(unpack(call), call.workspace, executor);
  }

  void run_on_cuda(const Call&, Stream) const override {
    refuse("it runs only on the CPU; use Conv on a GPU");
  }

 private:
  WinogradCall unpack(const Call& call) const {
    const Shape &x = call.inputs[kX].shape, &weights = call.inputs[kWeights].shape;
    return {x[0],
            x[1],
            weights[0],
            x[2],
            x[3],
            relu_,
            call.inputs[kX].as<const float>(),
            call.inputs[kWeights].as<const float>(),
            call.inputs[kBias].as<const float>(),
            call.outputs[0].as<float>()};
  }

  bool relu_;
};

}  // namespace

Description describe_winograd_conv() {
  constexpr DataType kFloat = DataType::kFloat32;
  Description description{"WinogradConv",
                          {{"x", {kFloat}}, {"weights", {kFloat}}, {"bias", {kFloat}}},
                          {{"y", kFloat}},
                          {OptionRule::flag("relu")},
                          make_operator<WinogradConv>};
  description.use = Description::kCpuOnly;
  return description;
}

}  // namespace opgraft
