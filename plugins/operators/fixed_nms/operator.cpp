// FixedNms: its tensors, options, shapes and workspace.
#include "core/error.h"
#include "core/shapes.h"
#include "operators/fixed_nms/rules.h"

namespace opgraft {
namespace {

constexpr const char* kInputNames[] = {"boxes", "scores", "groups"};
constexpr int32_t kAllBoxes = -1;  // as max_outputs

class FixedNms final : public Operator {
 public:
  explicit FixedNms(const Options& given)
      : max_outputs_(given.integer("max_outputs")),
        iou_threshold_(static_cast<float>(given.real("iou_threshold"))),
        score_threshold_(static_cast<float>(given.real("score_threshold"))) {
    if (iou_threshold_ < 0 || iou_threshold_ > 1) {
      refuse("iou_threshold must be from 0 to 1, got ", iou_threshold_);
    }
  }

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    check_boxes(kInputNames[0], inputs[0].shape);
    check_rank(kInputNames[1], inputs[1].shape, 2, "(B, N)");
    check_rank(kInputNames[2], inputs[2].shape, 2, "(B, N)");
    const Extent batch = shared_extent(kInputNames, inputs, {0, 1, 2}, 0, "B");
    const Extent boxes = shared_extent(kInputNames, inputs, {0, 1, 2}, 1, "N");
    if (inputs[0].shape[1] > kMaxNmsBoxes) {
      refuse("boxes must have N of at most ", kMaxNmsBoxes, ", got shape ",
             describe(inputs[0].shape), "; drop the lowest scores first");
    }
    return {{batch, max_outputs_ == kAllBoxes ? boxes : Extent::constant(max_outputs_)}, {batch}};
  }

  size_t workspace_bytes(const Call& call) const override {
    const size_t batch = call.inputs[0].shape[0], boxes = call.inputs[0].shape[1];
    const size_t kept = smaller<size_t>(boxes, max_outputs(call));
    return batch * (kept * (4 * sizeof(float) + sizeof(int64_t)) + 2 * boxes * sizeof(SortKey) +
                    sizeof(int64_t));
  }

  void run_on_cpu(const Call& call, const cpu::Executor& executor) const override {
    cpu::fixed_nms(unpack(call), executor);
  }

  void run_on_cuda(const Call& call, Stream stream) const override {
    cuda::check_launch(stream, [&](auto on) { return cuda::fixed_nms(unpack(call), on); });
  }

 private:
  int32_t max_outputs(const Call& call) const {
    return max_outputs_ == kAllBoxes ? static_cast<int32_t>(call.inputs[0].shape[1]) : max_outputs_;
  }

  FixedNmsCall unpack(const Call& given) const {
    const Tensors &in = given.inputs, &out = given.outputs;
    FixedNmsCall call{};
    call.batch = in[0].shape[0];
    call.boxes_per_image = static_cast<int32_t>(in[0].shape[1]);
    call.max_outputs = max_outputs(given);
    call.most_kept = smaller(call.boxes_per_image, call.max_outputs);
    call.iou_threshold = iou_threshold_;
    call.rank_limit = nms::rank_of_score(score_threshold_);
    call.group_type = in[2].type;
    call.boxes = in[0].as<const float>();
    call.scores = in[1].as<const float>();
    call.groups = in[2].data;
    call.indices = out[0].as<int64_t>();

    const int64_t kept = call.batch * call.most_kept;
    call.kept_boxes = static_cast<float*>(given.workspace);
    call.kept_groups = reinterpret_cast<int64_t*>(call.kept_boxes + 4 * kept);
    int64_t* const spare_counts = call.kept_groups + kept;
    call.counts = out[1].data ? out[1].as<int64_t>() : spare_counts;
    call.keys = reinterpret_cast<SortKey*>(spare_counts + call.batch);
    call.spare_keys = call.keys + call.batch * call.boxes_per_image;
    return call;
  }

  int32_t max_outputs_;
  float iou_threshold_;
  float score_threshold_;
};

}  // namespace

Description describe_fixed_nms() {
  using T = DataType;
  using Rule = OptionRule;
  Description description{
      "FixedNms",
      {{kInputNames[0], {T::kFloat32}},
       {kInputNames[1], {T::kFloat32}},
       {kInputNames[2], {T::kInt32, T::kInt64}}},
      {{"indices", T::kInt64}, {"counts", T::kInt64}},
      {
          Rule::real("iou_threshold", Rule::kFinite, 0).required("0.5 is usual"),
          Rule::integer("max_outputs", kAllBoxes, kMaxNmsBoxes, 0)
              .required("it is the width of indices"),
          Rule::real("score_threshold", Rule::kNumber, -INFINITY),
      },
      make_operator<FixedNms>};
  description.memory_remedy = "use a smaller max_outputs, which need never be above N";
  return description;
}

}  // namespace opgraft
