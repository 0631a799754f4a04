#include "core/error.h"
#include "cpu/executor.h"
#include "operators/tally/call.h"

namespace opgraft {
namespace {

class Tally final : public Operator {
 public:
  explicit Tally(const Options& options) : gains_(options.reals("gains")) {
    check_type("flag_type", static_cast<DataType>(options.integer("flag_type")),
               {DataType::kInt32, DataType::kBool});
  }

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    const Shape& shape = inputs[0].shape;
    if (shape.size() != 2 || shape[1] == 0 || inputs[1].shape != shape ||
        inputs[2].shape != shape) {
      refuse("the parts must share one shape (R, N), got ", describe(shape));
    }
    return {{Extent::axis(0, 0), Extent::size(3, 0)}, {Extent::axis(0, 0)}};
  }

  size_t workspace_bytes(const Call& call) const override {
    return sizeof(float) * element_count("a", call.inputs[0].shape);
  }

  void run_on_cpu(const Call& given, const cpu::Executor& executor) const override {
    const TallyCall call = unpack(given);
    cpu::for_each_range(executor, call.rows, 64, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        mix_row(call, row);
        tile_row(call, row);
      }
    });
  }

  void run_on_cuda(const Call& call, Stream stream) const override {
    cuda::check_launch(stream, [&](auto on) { return cuda::tally(unpack(call), on); });
  }

 private:
  TallyCall unpack(const Call& given) const {
    TallyCall call{};
    for (const double gain : gains_) {
      call.parts[call.count] = given.inputs[call.count].as<const float>();
      call.gains[call.count++] = static_cast<float>(gain);
    }
    call.rows = given.inputs[0].shape[0];
    call.columns = given.inputs[0].shape[1];
    call.width = given.outputs[0].shape[1];
    call.mix = static_cast<float*>(given.workspace);
    call.tiled = given.outputs[0].as<float>();
    call.positive = given.outputs[1].data;
    call.flag_type = given.outputs[1].type;
    return call;
  }

  Reals gains_;
};

}  // namespace

Description describe_tally() {
  using T = DataType;
  return {
      "Tally",
      {{"a", {T::kFloat32}}, {"b", {T::kFloat32}}, {"c", {T::kFloat32}}, {"size", {T::kInt64}, 1}},
      {{"tiled", T::kUnknown, 0}, {"positive", T::kUnknown, -1, "flag_type"}},
      {OptionRule::real("gains", OptionRule::kFinite, 0).list(1, 3, {1}),
       OptionRule::integer("flag_type", 0, 16, static_cast<int32_t>(T::kBool))},
      make_operator<Tally>,
      2};
}

}  // namespace opgraft
