// YoloDetections: its tensors, options and shapes, and the place of a frame in the network's input.
#include "core/error.h"
#include "core/shapes.h"
#include "operators/fixed_nms/call.h"
#include "operators/yolo_detections/call.h"

namespace opgraft {
namespace {

constexpr const char* kInputNames[] = {"head", "frame", "canvas"};
constexpr int64_t kLongestSide = 1 << 30;  // so that no product of two sides overflows

// Both sizes are (height, width). A scaled side that ends in a half rounds to even.
Letterbox fit(const int64_t* frame, const int64_t* canvas) {
  for (const int64_t side : {frame[0], frame[1], canvas[0], canvas[1]}) {
    if (side < 0 || side > kLongestSide) {
      refuse("frame and canvas must hold sides from 0 to ", kLongestSide, ", got ", side);
    }
  }
  const int64_t given[] = {larger<int64_t>(frame[0], 1), larger<int64_t>(frame[1], 1)};
  const int filled = given[1] * canvas[0] <= given[0] * canvas[1] ? 0 : 1;
  const int64_t target = canvas[filled], source = given[filled];
  Letterbox letterbox{};
  letterbox.scale = static_cast<float>(target) / static_cast<float>(source);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t doubled = 2 * given[axis] * target + source;
    int64_t side = doubled / (2 * source);
    if (doubled % (2 * source) == 0) side -= side % 2;
    const int64_t margin = (canvas[axis] - larger<int64_t>(smaller(side, canvas[axis]), 1)) / 2;
    letterbox.margins[1 - axis] = static_cast<float>(margin);
    letterbox.frame[1 - axis] = static_cast<float>(frame[axis]);
  }
  return letterbox;
}

class YoloDetections final : public Operator {
 public:
  explicit YoloDetections(const Options& options)
      : axis_(options.integer("axis")),
        first_class_(options.integer("first_class")),
        max_outputs_(options.integer("max_outputs")),
        iou_threshold_(static_cast<float>(options.real("iou_threshold"))),
        score_threshold_(static_cast<float>(options.real("score_threshold"))) {
    if (iou_threshold_ < 0 || iou_threshold_ > 1) {
      refuse("iou_threshold must be from 0 to 1, got ", iou_threshold_);
    }
  }

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    const Shape& head = inputs[0].shape;
    check_rank(kInputNames[0], head, 3, axis_ == 1 ? "(B, numbers, N)" : "(B, N, numbers)");
    const bool has_no_class = head[axis_] >= 0 && head[axis_] <= first_class_;
    if (has_no_class || larger(head[1], head[2]) > kMaxNmsBoxes) {
      refuse("head must have more than ", first_class_, " numbers for a box along axis ", axis_,
             ", and no axis longer than ", kMaxNmsBoxes, ", got shape ", describe(head));
    }
    for (const size_t input : {1, 2}) {
      const Shape& size = inputs[input].shape;
      if (size.size() != 1 || (size[0] >= 0 && size[0] != 2)) {
        refuse(kInputNames[input], " must be (height, width), got shape ", describe(size));
      }
    }
    const Extent batch = Extent::axis(0, 0), rows = Extent::constant(max_outputs_);
    return {{batch, rows, Extent::constant(4)}, {batch, rows}, {batch, rows}, {batch}};
  }

  void run_on_cpu(const Call& given, const cpu::Executor& executor) const override {
    const Tensors &in = given.inputs, &out = given.outputs;
    YoloCall call{};
    call.batch = in[0].shape[0];
    call.boxes_per_image = static_cast<int32_t>(in[0].shape[3 - axis_]);
    call.numbers_per_box = static_cast<int32_t>(in[0].shape[axis_]);
    call.first_class = first_class_;
    call.boxes_first = axis_ == 2;
    call.max_outputs = max_outputs_;
    call.iou_threshold = iou_threshold_;
    call.score_threshold = score_threshold_;
    call.letterbox = fit(in[1].as<const int64_t>(), in[2].as<const int64_t>());
    call.head = in[0].as<const float>();
    call.boxes = out[0].as<float>();
    call.scores = out[1].as<float>();
    call.labels = out[2].as<int64_t>();
    call.counts = out[3].as<int64_t>();
    cpu::yolo_detections(call, executor);
  }

  void run_on_cuda(const Call&, Stream) const override {
    refuse("it runs only on the CPU; use FixedNms on a GPU");
  }

 private:
  size_t axis_;
  int32_t first_class_;
  int32_t max_outputs_;
  float iou_threshold_;
  float score_threshold_;
};

}  // namespace

Description describe_yolo_detections() {
  using T = DataType;
  using Rule = OptionRule;
  Description description{
      "YoloDetections",
      {{kInputNames[0], {T::kFloat32}},
       {kInputNames[1], {T::kInt64}},
       {kInputNames[2], {T::kInt64}}},
      {{"boxes", T::kFloat32},
       {"scores", T::kFloat32},
       {"labels", T::kInt64},
       {"counts", T::kInt64}},
      {
          Rule::integer("axis", 1, 2, 1),
          Rule::integer("first_class", 4, 5, 4),
          Rule::real("iou_threshold", Rule::kFinite, 0).required("0.7 is usual"),
          Rule::integer("max_outputs", 1, kMaxNmsBoxes, 1).required("300 is usual"),
          Rule::real("score_threshold", Rule::kNumber, -INFINITY),
      },
      make_operator<YoloDetections>};
  description.memory_remedy = "use a smaller max_outputs";
  description.use = Description::kCpuOnly;
  return description;
}

}  // namespace opgraft
