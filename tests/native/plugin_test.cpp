// The plugins' identity, stored format and refusals. Their answers are tested from Python.
#include <cuda_runtime.h>

#include <cmath>

#include "plugin_host.h"

using namespace nvinfer1;
using opgraft::Attributes;
using opgraft::Integers;
using opgraft::Reals;
using Type = opgraft::DataType;

namespace {

constexpr char kMask[] = "MaskTarget", kRelu[] = "ThresholdedReluEx";

bool logged(const std::string& plugin, const std::string& cause) {
  const std::string errors = take_errors();
  const bool found =
      errors.find("opgraft " + plugin + ": ") == 0 && errors.find(cause) != errors.npos;
  if (!found) std::fprintf(stderr, "logged: %s\n", errors.c_str());
  return found;
}

void test_identity() {
  for (const std::string name : {kMask, kRelu}) {
    const PluginPtr plugin =
        Fields(name == kMask ? Attributes{{"num_classes", Integers{1}}} : Attributes{})
            .create(name);
    const auto& core = *static_cast<IPluginV3OneCore*>(
        plugin->getCapabilityInterface(PluginCapabilityType::kCORE));
    EXPECT(core.getPluginName() == name);
    EXPECT(core.getPluginVersion() == std::string("1") &&
           creator(name).getPluginVersion() == std::string("1"));
    EXPECT(core.getPluginNamespace() == std::string("opgraft"));
    EXPECT(creator(name).getPluginNamespace() == std::string("opgraft"));
  }
}

// These are the fields inside users' engines. They must load in every later release.
void test_format_1_loads() {
  const PluginPtr mask = Fields({{"format_version", Integers{1}},
                                 {"num_classes", Integers{80}},
                                 {"mask_size", Integers{14, 7}},
                                 {"sample_ratio", Integers{3}},
                                 {"first_class", Integers{0}},
                                 {"aligned", Integers{1}},
                                 {"clip", Integers{1}},
                                 {"binarize", Integers{1}},
                                 {"binarize_threshold", Reals{0.25}}})
                             .create(kMask, TensorRTPhase::kRUNTIME);
  EXPECT(build_side(mask).getMetadataString() ==
         std::string("format_version=1 num_classes=80 mask_size=14,7 sample_ratio=3 first_class=0 "
                     "aligned=1 clip=1 binarize=1 binarize_threshold=0.25"));
  const PluginPtr relu =
      Fields({{"format_version", Integers{1}}, {"threshold", Reals{0.5}}, {"value", Reals{-2}}})
          .create(kRelu, TensorRTPhase::kRUNTIME);
  EXPECT(build_side(relu).getMetadataString() ==
         std::string("format_version=1 threshold=0.5 value=-2"));
}

void test_bad_fields() {
  const std::pair<Attributes, const char*> cases[] = {
      {{{"mask_size", Integers{0}}}, "mask_size must be from 1 to 1024, got 0"},
      {{{"mask_size", Integers{1, 2, 3}}}, "mask_size must be 1 to 2 integers"},
      {{{"sample_ratio", Reals{2}}}, "sample_ratio must be one integer"},
      {{{"aligned", Integers{2}}}, "aligned must be from 0 to 1"},
      {{{"binarize_threshold", Reals{NAN}}}, "binarize_threshold must be finite"},
      {{{"preset", std::string("mmdet")}}, "unknown attribute 'preset'"},
      {{{"plugin_version", std::string("2")}}, "upgrade opgraft"},
      {{{"format_version", Integers{2}}, {"new_field", Integers{1}}}, "format_version 2"}};
  for (auto [attributes, cause] : cases) {
    attributes["num_classes"] = Integers{3};
    EXPECT(!Fields(attributes).create(kMask, TensorRTPhase::kRUNTIME) && logged(kMask, cause));
  }
  EXPECT(!Fields().create(kMask) && logged(kMask, "num_classes is required"));
  EXPECT(!Fields({{"threshold", Reals{NAN}}}).create(kRelu) && logged(kRelu, "NaN"));
  Fields no_data;
  no_data.add("value", PluginFieldType::kFLOAT32, nullptr, 1);
  EXPECT(!no_data.create(kRelu) && logged(kRelu, "has no data"));
  EXPECT(!creator(kRelu).createPlugin("layer", nullptr, TensorRTPhase::kBUILD) &&
         logged(kRelu, "missing"));
}

void test_bad_tensors() {
  const PluginPtr plugin = Fields({{"num_classes", Integers{3}}}).create(kMask);
  DataType types[] = {DataType::kHALF, DataType::kFLOAT, DataType::kINT32, DataType::kINT64},
           results[2];
  EXPECT(build_side(plugin).getOutputDataTypes(results, 2, types, 4) != 0);
  EXPECT(logged(kMask, "rois must be float32, got float16"));
  EXPECT(build_side(plugin).getOutputDataTypes(results, 2, types, 3) != 0 &&
         logged(kMask, "4 input(s)"));
  EXPECT(infer_shapes(plugin, {{5, 4}, {1, 2, 8, 8}, {1, 5}, {1, 5}}, true).empty());
  EXPECT(logged(kMask, "rois must have shape (B, N, 4)"));
  EXPECT(infer_shapes(plugin, {{1, 5, 4}, {1, 2, 8, 8}, {1, 6}, {1, 5}}, false).empty());
  EXPECT(logged(kMask, "matches must have N = 5"));

  const PluginTensorDesc indices = describe_tensor({Type::kInt32, {1, 5}});
  const PluginTensorDesc in[] = {describe_tensor({Type::kFloat32, {1, 5, 4}}),
                                 describe_tensor({Type::kFloat16, {2, 2, 8, 8}}), indices, indices};
  EXPECT(runtime_side(plugin).onShapeChange(in, 4, in, 2) != 0 &&
         logged(kMask, "gt_masks must have B = 1"));
}

void test_bad_enqueue() {
  const PluginPtr plugin = Fields().create(kRelu);
  const Buffer x({Type::kFloat32, {8}});
  const PluginTensorDesc right = describe_tensor(x.info),
                         small = describe_tensor({Type::kFloat32, {4}});
  const PluginTensorDesc integers = describe_tensor({Type::kInt32, {8}});
  const auto enqueue = [&](const PluginTensorDesc& in, const PluginTensorDesc& out, void* data) {
    return runtime_side(plugin).enqueue(&in, &out, &data, &data, nullptr, nullptr);
  };
  EXPECT(enqueue(right, small, x.data) != 0 && logged(kRelu, "an output must be float32 (8,)"));
  EXPECT(enqueue(integers, integers, x.data) != 0 && logged(kRelu, "got int32"));
  EXPECT(enqueue(right, right, nullptr) != 0 && logged(kRelu, "has no address"));
  emulation::settings.launch_result = cudaErrorNoDevice;
  EXPECT(enqueue(right, right, x.data) != 0 && logged(kRelu, "no CUDA-capable device"));
  emulation::settings = {};
  EXPECT(enqueue(right, right, x.data) == 0);
}

void test_formats() {
  constexpr char kPyramid[] = "PyramidRoiAlign";
  const PluginPtr plugin = Fields({{"scales", Reals{0.25}}}).create(kPyramid);
  const auto level = [](Type type, int64_t channels, bool last) {
    return describe_tensor({type, {1, channels, 5, 5}, nullptr, last});
  };
  const PluginTensorDesc rois = describe_tensor({Type::kFloat32, {1, 3, 4}});
  const auto supports = [&](std::vector<PluginTensorDesc> levels) {
    std::vector<DynamicPluginTensorDesc> tensors{{rois, {}, {}, {}}};
    for (const PluginTensorDesc& desc : levels) tensors.push_back({desc, {}, {}, {}});
    return build_side(plugin).supportsFormatCombination(static_cast<int32_t>(levels.size()),
                                                        tensors.data(), 6, 1);
  };
  const PluginTensorDesc last = level(Type::kFloat16, 16, true),
                         first = level(Type::kFloat16, 16, false);
  EXPECT(supports({last}) && supports({last, last}) && supports({first, first}));
  EXPECT(!supports({last, first}) && !supports({first, last}));
  EXPECT(!supports({level(Type::kFloat32, 16, true)}) &&
         !supports({level(Type::kFloat16, -1, true)}));

  const PluginTensorDesc padded = level(Type::kFloat16, 12, true);
  const PluginTensorDesc in[] = {rois, padded, padded, padded, padded, padded};
  const PluginTensorDesc out = describe_tensor({Type::kFloat16, {1, 3, 12, 7, 7}});
  char byte = 0;
  const std::vector<void*> data(6, &byte);
  EXPECT(!supports({padded}));
  EXPECT(runtime_side(plugin).enqueue(in, &out, data.data(), data.data(), nullptr, nullptr) != 0 &&
         logged(kPyramid, "features_0 has a format that the plugin did not offer"));
}

}  // namespace

int main() {
  test_identity();
  test_format_1_loads();
  test_bad_fields();
  test_bad_tensors();
  test_bad_enqueue();
  test_formats();
  std::printf("TensorRT %d.%d\n", NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR);
}
