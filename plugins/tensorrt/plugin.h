// IPluginV3 for any operator.
//
// A plugin is only its options. Shapes are read again at every enqueue, so there is no state to
// go stale between profiles, contexts or CUDA graph captures.
#pragma once

#include <NvInferRuntime.h>

#include "tensorrt/fields.h"
#include "tensorrt/layer.h"
#include "tensorrt/log.h"

namespace opgraft::trt {

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuild,
                     public nvinfer1::IPluginV3OneRuntime {
  using Tensor = nvinfer1::PluginTensorDesc;
  using DynamicTensor = nvinfer1::DynamicPluginTensorDesc;

 public:
  explicit Plugin(const Node& node)
      : name_(node.description().op_type),
        layer_(node),
        fields_(node.description().options, node.options().all()) {}

  nvinfer1::IPluginCapability* getCapabilityInterface(
      nvinfer1::PluginCapabilityType type) noexcept override {
    using Type = nvinfer1::PluginCapabilityType;
    if (type == Type::kCORE) return static_cast<nvinfer1::IPluginV3OneCore*>(this);
    if (type == Type::kBUILD) return static_cast<nvinfer1::IPluginV3OneBuild*>(this);
    if (type == Type::kRUNTIME) return static_cast<nvinfer1::IPluginV3OneRuntime*>(this);
    return nullptr;
  }

  nvinfer1::IPluginV3* clone() noexcept override {
    Plugin* copy = nullptr;
    guarded(name_, [&] { copy = new Plugin(layer_.node()); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return kOperatorVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }
  const char* getMetadataString() noexcept override { return fields_.summary().c_str(); }
  int32_t getNbOutputs() const noexcept override { return layer_.output_count(); }

  int32_t getOutputDataTypes(nvinfer1::DataType* outputs, int32_t output_count,
                             const nvinfer1::DataType* inputs,
                             int32_t input_count) const noexcept override {
    return guarded(name_, [&] {
      layer_.check_counts(inputs, input_count, outputs, output_count);
      for (int32_t i = 0; i < output_count; ++i) outputs[i] = layer_.output_type(i, inputs);
    });
  }

  int32_t getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count,
                          const nvinfer1::DimsExprs* sizes, int32_t size_count,
                          nvinfer1::DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override {
    return guarded(name_, [&] {
      layer_.check_counts(inputs, input_count, outputs, output_count);
      layer_.output_shapes(inputs, sizes, size_count, outputs, builder);
    });
  }

  // Reads no entry past `position`. A refusal here is an answer, so it is not logged.
  bool supportsFormatCombination(int32_t position, const DynamicTensor* tensors,
                                 int32_t input_count, int32_t output_count) noexcept override {
    try {
      layer_.check_counts(tensors, input_count, tensors, output_count);
      if (position < 0 || position >= input_count + output_count) return false;
      if (position < input_count) return layer_.supports_input(position, tensors);
      const Tensor& tensor = tensors[position].desc;
      if (tensor.format != nvinfer1::TensorFormat::kLINEAR) return false;
      std::vector<nvinfer1::DataType> types;
      for (int32_t i = 0; i < input_count; ++i) types.push_back(tensors[i].desc.type);
      return tensor.type == layer_.output_type(position - input_count, types.data());
    } catch (const std::exception&) {
      return false;
    }
  }

  int32_t configurePlugin(const DynamicTensor* inputs, int32_t input_count,
                          const DynamicTensor* outputs, int32_t output_count) noexcept override {
    return guarded(name_, [&] {
      layer_.check_counts(inputs, input_count, outputs, output_count);
      std::vector<Tensor> tensors;
      for (int32_t i = 0; i < input_count; ++i) tensors.push_back(inputs[i].desc);
      layer_.check_inputs(tensors.data());
    });
  }

  size_t getWorkspaceSize(const DynamicTensor* inputs, int32_t input_count,
                          const DynamicTensor* outputs,
                          int32_t output_count) const noexcept override {
    size_t bytes = 0;
    guarded(name_, [&] {
      layer_.check_counts(inputs, input_count, outputs, output_count);
      bytes = layer_.workspace_bytes(largest(inputs, input_count).data(),
                                     largest(outputs, output_count).data());
    });
    return bytes;
  }

  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return fields_.collection();
  }

  nvinfer1::IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override {
    return clone();
  }

  int32_t onShapeChange(const Tensor* inputs, int32_t input_count, const Tensor* outputs,
                        int32_t output_count) noexcept override {
    return guarded(name_, [&] {
      layer_.check_counts(inputs, input_count, outputs, output_count);
      layer_.check_inputs(inputs);
    });
  }

  int32_t enqueue(const Tensor* inputs, const Tensor* outputs, const void* const* input_data,
                  void* const* output_data, void* workspace,
                  cudaStream_t stream) noexcept override {
    return guarded(name_, [&] {
      layer_.enqueue(inputs, outputs, input_data, output_data, workspace, stream);
    });
  }

 private:
  static std::vector<Tensor> largest(const DynamicTensor* tensors, int32_t count) {
    std::vector<Tensor> found;
    for (int32_t i = 0; i < count; ++i) found.emplace_back(tensors[i].desc).dims = tensors[i].max;
    return found;
  }

  const char* const name_;
  const Layer layer_;
  const FieldList fields_;
};

}  // namespace opgraft::trt
