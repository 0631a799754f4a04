// GemmConv: its tensors, options and shapes.
#include "core/error.h"
#include "core/shapes.h"
#include "operators/gemm_conv/call.h"

namespace opgraft {
namespace {

enum Input { kX, kWeights, kBias, kAddend };

constexpr int32_t kMaxPad = 1 << 10;

bool differ(int64_t extent, int64_t other) { return extent >= 0 && other >= 0 && extent != other; }

// The general case of ONNX's Add, for which the kernel's own addition does not do.
void add_with_broadcast(const TensorInfo& sums, const TensorInfo& addend, bool relu,
                        const TensorInfo& y) {
  const int64_t channels = y.shape[1], height = y.shape[2], width = y.shape[3];
  const int64_t sums_step = sums.shape[3] > 1, addend_step = addend.shape[3] > 1;
  const float least = relu ? 0 : -INFINITY;
  for (int64_t row = 0; row < y.shape[0] * channels * height; ++row) {
    const auto row_of = [&](const TensorInfo& tensor) {
      const Shape& shape = tensor.shape;
      const int64_t image = row / height / channels % shape[0], channel = row / height % shape[1];
      return tensor.as<const float>() +
             ((image * shape[1] + channel) * shape[2] + row % shape[2]) * shape[3];
    };
    const float *first = row_of(sums), *second = row_of(addend);
    float* const to = y.as<float>() + row * width;
    for (int64_t x = 0; x < width; ++x) {
      to[x] = larger(first[x * sums_step] + second[x * addend_step], least);
    }
  }
}

class GemmConv final : public Operator {
 public:
  explicit GemmConv(const Options& options)
      : strides_(options.integers("strides")),
        pads_(options.integers("pads")),
        relu_(options.integer("relu")) {}

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    check_convolution(inputs[kX].shape, inputs[kWeights].shape, inputs[kBias].shape);
    const Shape sums = convolved_shape(inputs), &addend = inputs[kAddend].shape;
    check_rank("addend", addend, 4, "(B, K, H, W)");
    ShapeRule rule;
    for (size_t axis = 0; axis < 4; ++axis) {
      if (differ(sums[axis], addend[axis]) && sums[axis] != 1 && addend[axis] != 1) {
        refuse("addend must broadcast with the convolution's shape ", describe(sums), ", got ",
               describe(addend));
      }
      rule.push_back(Extent::constant(sums[axis] == 1 ? addend[axis] : sums[axis]));
    }
    return {rule};
  }

  size_t workspace_bytes(const Call& call) const override {
    const Shape sums = convolved_shape(call.inputs);
    return sums == call.outputs[0].shape ? 0 : element_count("y", sums) * sizeof(float);
  }

  void run_on_cpu(const Call& given, const cpu::Executor& executor) const override {
    const TensorInfo &addend = given.inputs[kAddend], &y = given.outputs[0];
    if (element_count("y", y.shape) == 0) return;
    const Shape shape = convolved_shape(given.inputs);
    const TensorInfo sums{y.type, shape, shape == y.shape ? y.data : given.workspace};
    const bool adds_nothing = element_count("addend", addend.shape) == 1 && !*addend.as<float>();
    const bool in_one_pass = adds_nothing || addend.shape == shape;
    cpu::gemm_conv({shape[0], given.inputs[kX].shape[1], shape[1], axis_of(given.inputs, 0),
                    axis_of(given.inputs, 1), relu_ && in_one_pass, given.inputs[kX].as<float>(),
                    given.inputs[kWeights].as<float>(), given.inputs[kBias].as<float>(),
                    addend.shape == shape ? addend.as<float>() : nullptr, sums.as<float>()},
                   executor);
    if (!in_one_pass) add_with_broadcast(sums, addend, relu_, y);
  }

  void run_on_cuda(const Call&, Stream) const override {
    refuse("it runs only on the CPU; use Conv on a GPU");
  }

 private:
  ConvAxis axis_of(const Tensors& inputs, size_t axis) const {
    const int64_t size = inputs[kX].shape[2 + axis], kernel = inputs[kWeights].shape[2 + axis];
    ConvAxis found{size, kernel, strides_[axis], pads_[axis], -1};
    if (size < 0 || kernel < 0) return found;
    const int64_t padded = size + pads_[axis] + pads_[2 + axis];
    if (kernel == 0 || padded < kernel) {
      refuse("weights of shape ", describe(inputs[kWeights].shape), " do not fit x of shape ",
             describe(inputs[kX].shape), " with its padding");
    }
    found.out_size = (padded - kernel) / found.stride + 1;
    return found;
  }

  Shape convolved_shape(const Tensors& inputs) const {
    return {inputs[kX].shape[0], inputs[kWeights].shape[0], axis_of(inputs, 0).out_size,
            axis_of(inputs, 1).out_size};
  }

  Integers strides_;
  Integers pads_;
  bool relu_;
};

}  // namespace

void check_convolution(const Shape& x, const Shape& weights, const Shape& bias) {
  check_rank("x", x, 4, "(B, C, H, W)");
  if (weights.size() != 4 || differ(weights[1], x[1])) {
    refuse("weights must have shape (K, C, h, w) for x of shape ", describe(x), ", got ",
           describe(weights));
  }
  if (bias.size() != 1 || differ(bias[0], weights[0])) {
    refuse("bias must have shape (K,) for weights of shape ", describe(weights), ", got ",
           describe(bias));
  }
}

Description describe_gemm_conv() {
  constexpr DataType kFloat = DataType::kFloat32;
  Description description{
      "GemmConv",
      {{"x", {kFloat}}, {"weights", {kFloat}}, {"bias", {kFloat}}, {"addend", {kFloat}}},
      {{"y", kFloat}},
      {OptionRule::integer("strides", 1, 2, 1).list(2, 2, {1, 1}),
       OptionRule::integer("pads", 0, kMaxPad, 0).list(4, 4, {0, 0, 0, 0}),
       OptionRule::flag("relu")},
      make_operator<GemmConv>};
  description.use = Description::kCpuOnly;
  return description;
}

}  // namespace opgraft
