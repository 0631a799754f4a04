// Calls the shipped MaskTarget plugin as an engine would, so that timing it needs no TensorRT.
#include <NvInferRuntime.h>

#include <cstring>
#include <initializer_list>
#include <memory>

using namespace nvinfer1;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) noexcept;

namespace {

PluginTensorDesc tensor(DataType type, std::initializer_list<int64_t> extents) {
  PluginTensorDesc desc{};
  desc.type = type;
  desc.format = TensorFormat::kLINEAR;
  for (const int64_t extent : extents) desc.dims.d[desc.dims.nbDims++] = extent;
  return desc;
}

}  // namespace

// `sizes` is B, N, M, H, W, and `data` the four inputs and the two outputs. Returns 0 on success.
extern "C" int enqueue_mask_target(int32_t num_classes, const int64_t* sizes, void* const* data,
                                   cudaStream_t stream) {
  int32_t count = 0;
  IPluginCreatorInterface* const* creators = getCreators(count);
  const PluginField field("num_classes", &num_classes, PluginFieldType::kINT32, 1);
  const PluginFieldCollection fields{1, &field};
  std::unique_ptr<IPluginV3> plugin;
  for (int32_t i = 0; i < count; ++i) {
    auto& creator = *static_cast<IPluginCreatorV3One*>(creators[i]);
    if (std::strcmp(creator.getPluginName(), "MaskTarget") == 0) {
      plugin.reset(creator.createPlugin("layer", &fields, TensorRTPhase::kBUILD));
    }
  }
  if (!plugin) return 1;

  const int64_t b = sizes[0], n = sizes[1];
  const PluginTensorDesc indices = tensor(DataType::kINT64, {b, n});
  const PluginTensorDesc output =
      tensor(DataType::kFLOAT, {b, n, num_classes ? num_classes : 1, 28, 28});
  const PluginTensorDesc in[] = {tensor(DataType::kFLOAT, {b, n, 4}),
                                 tensor(DataType::kHALF, {b, sizes[2], sizes[3], sizes[4]}),
                                 indices, indices};
  const PluginTensorDesc out[] = {output, output};
  auto* runtime = static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  return runtime->enqueue(in, out, data, data + 4, nullptr, stream);
}
