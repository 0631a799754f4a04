// PasteMasks: its tensors, options and shapes.
#include "core/error.h"
#include "core/shapes.h"
#include "operators/paste_masks/call.h"

namespace opgraft {
namespace {

constexpr const char* kInputNames[] = {"masks", "boxes", "size"};

// A cell's offset in its mask fits 32 bits, and float32 holds the centre of every pixel.
constexpr int64_t kMaxMaskSide = 1 << 14;
constexpr int64_t kMaxPastedSide = 1 << 20;

class PasteMasks final : public Operator {
 public:
  explicit PasteMasks(const Options& given)
      : whole_pixels_(given.integer("whole_pixels")),
        threshold_(static_cast<float>(given.real("binarize_threshold"))) {
    const int32_t type = given.integer("output_type");
    if (type != static_cast<int32_t>(DataType::kFloat32) &&
        type != static_cast<int32_t>(DataType::kBool)) {
      refuse("output_type must be 1 for float32 or 9 for bool, got ", type);
    }
  }

  std::vector<ShapeRule> shapes(const Tensors& inputs) const override {
    const Shape& masks = inputs[0].shape;
    // As torchvision holds one image's.
    if (masks.size() == 4 && masks[1] == 1 && inputs[1].shape.size() == 2) {
      refuse("masks and boxes must have the shapes (B, N, h, w) and (B, N, 4), got ",
             describe(masks), " and ", describe(inputs[1].shape),
             "; for one image, pass masks[None, :, 0] and boxes[None]");
    }
    check_rank(kInputNames[0], masks, 4, "(B, N, h, w)");
    check_boxes(kInputNames[1], inputs[1].shape);
    for (const int64_t side : {masks[2], masks[3]}) {
      if (side == 0 || side > kMaxMaskSide) {
        refuse("masks must have h and w from 1 to ", kMaxMaskSide, ", got shape ", describe(masks));
      }
    }
    return {{shared_extent(kInputNames, inputs, {0, 1}, 0, "B"),
             shared_extent(kInputNames, inputs, {0, 1}, 1, "N"), Extent::size(2, 0),
             Extent::size(2, 1)}};
  }

  void run_on_cpu(const Call& call, const cpu::Executor& executor) const override {
    cpu::paste_masks(unpack(call), call.outputs_zeroed, executor);
  }

  void run_on_cuda(const Call& call, Stream stream) const override {
    cuda::check_launch(stream, [&](auto on) { return cuda::paste_masks(unpack(call), on); });
  }

  PasteMasksCall unpack(const Call& given) const {
    const TensorInfo &masks = given.inputs[0], &pasted = given.outputs[0];
    // Not in `shapes`, to which TensorRT does not show the size.
    if (larger(pasted.shape[2], pasted.shape[3]) > kMaxPastedSide) {
      refuse("size must be at most ", kMaxPastedSide, " on each side, got ",
             describe(Shape{pasted.shape[2], pasted.shape[3]}), "; paste the image in tiles");
    }
    PasteMasksCall call{};
    call.whole_pixels = whole_pixels_;
    call.threshold = threshold_;
    call.count = pasted.shape[0] * pasted.shape[1];
    call.mask_height = static_cast<int32_t>(masks.shape[2]);
    call.mask_width = static_cast<int32_t>(masks.shape[3]);
    // torchvision takes the width's ratio for both axes.
    call.growth = static_cast<float>(call.mask_width + 2) / static_cast<float>(call.mask_width);
    call.height = static_cast<int32_t>(pasted.shape[2]);
    call.width = static_cast<int32_t>(pasted.shape[3]);
    call.mask_type = masks.type;
    call.output_type = pasted.type;
    call.masks = masks.data;
    call.boxes = given.inputs[1].as<const float>();
    call.pasted = pasted.data;
    return call;
  }

 private:
  bool whole_pixels_;
  float threshold_;
};

}  // namespace

PasteMasksCall unpack_paste_masks(const Operator& paste_masks, const Call& call) {
  return dynamic_cast<const PasteMasks&>(paste_masks).unpack(call);
}

Description describe_paste_masks() {
  using T = DataType;
  using Rule = OptionRule;
  Description description{
      "PasteMasks",
      {{kInputNames[0], {T::kFloat16, T::kFloat32}},
       {kInputNames[1], {T::kFloat32}},
       {kInputNames[2], {T::kInt64}, 2}},
      {{"pasted", T::kUnknown, -1, "output_type"}},
      // The defaults are the `torchvision` preset.
      {
          Rule::integer("whole_pixels", 0, 1, 1),
          Rule::integer("output_type", INT32_MIN, INT32_MAX, static_cast<int32_t>(T::kFloat32)),
          Rule::real("binarize_threshold", Rule::kFinite, 0.5),
      },
      make_operator<PasteMasks>};
  description.memory_remedy =
      "paste fewer masks per call or into a smaller size; binary masks take a quarter of the "
      "memory of soft ones";
  return description;
}

}  // namespace opgraft
