// FastTopK: its tensors, options and shapes.
#include "core/error.h"
#include "core/shapes.h"
#include "operators/fast_top_k/call.h"
#include "operators/fixed_nms/call.h"

namespace opgraft {
namespace {

constexpr int32_t kMaxAxis = 7;

class FastTopK final : public Operator {
 public:
  explicit FastTopK(const Options& options)
      : k_(options.integer("k")), axis_(options.integer("axis")) {}

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    const Shape& x = inputs[0].shape;
    if (axis_ >= x.size()) refuse("x of shape ", describe(x), " has no axis ", axis_);
    if (x[axis_] >= 0 && (x[axis_] < k_ || x[axis_] > kMaxNmsBoxes)) {
      refuse("x must have from ", k_, " to ", kMaxNmsBoxes, " entries along axis ", axis_,
             ", got shape ", describe(x));
    }
    ShapeRule rule;
    for (size_t axis = 0; axis < x.size(); ++axis) {
      rule.push_back(axis == axis_ ? Extent::constant(k_) : Extent::axis(0, axis));
    }
    return {rule, rule};
  }

  void run_on_cpu(const Call& call, const cpu::Executor& executor) const override {
    const Shape& x = call.inputs[0].shape;
    if (element_count("x", x) == 0) return;
    int64_t outer = 1, inner = 1;
    for (size_t axis = 0; axis < axis_; ++axis) outer *= x[axis];
    for (size_t axis = axis_ + 1; axis < x.size(); ++axis) inner *= x[axis];
    cpu::fast_top_k(
        {outer, inner, static_cast<int32_t>(x[axis_]), k_, call.inputs[0].as<const float>(),
         call.outputs[0].as<float>(), call.outputs[1].as<int64_t>()},
        executor);
  }

  void run_on_cuda(const Call&, Stream) const override {
    refuse("it runs only on the CPU; use TopK on a GPU");
  }

 private:
  int32_t k_;
  size_t axis_;
};

}  // namespace

Description describe_fast_top_k() {
  Description description{
      "FastTopK",
      {{"x", {DataType::kFloat32}}},
      {{"values", DataType::kFloat32}, {"indices", DataType::kInt64}},
      {OptionRule::integer("k", 1, kMaxNmsBoxes, 1), OptionRule::integer("axis", 0, kMaxAxis, 0)},
      make_operator<FastTopK>};
  description.use = Description::kCpuOnly;
  return description;
}

}  // namespace opgraft
