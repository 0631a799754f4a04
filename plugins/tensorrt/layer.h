// Any operator as a TensorRT layer. Errors are thrown; plugin.h catches them.
//
// TensorRT hands an operator's size inputs over apart from the others, and only while it builds.
// At run time their values are read back from the outputs' shapes.
#pragma once

#include <NvInferRuntime.h>

#include "core/node.h"

namespace opgraft::trt {

class Layer {
 public:
  using Desc = nvinfer1::PluginTensorDesc;

  explicit Layer(Node node);

  const Node& node() const { return node_; }
  int32_t input_count() const { return input_count_; }
  int32_t output_count() const { return static_cast<int32_t>(node_.description().outputs.size()); }

  void check_counts(const void* inputs, int32_t given_inputs, const void* outputs,
                    int32_t given_outputs) const;
  // Reads no entry past `input`. A wrong type is thrown.
  bool supports_input(int32_t input, const nvinfer1::DynamicPluginTensorDesc* tensors) const;
  nvinfer1::DataType output_type(int32_t output, const nvinfer1::DataType* inputs) const;
  void output_shapes(const nvinfer1::DimsExprs* inputs, const nvinfer1::DimsExprs* sizes,
                     int32_t size_count, nvinfer1::DimsExprs* outputs,
                     nvinfer1::IExprBuilder& builder) const;
  void check_inputs(const Desc* inputs) const;
  size_t workspace_bytes(const Desc* inputs, const Desc* outputs) const;
  void enqueue(const Desc* inputs, const Desc* outputs, const void* const* input_data,
               void* const* output_data, void* workspace, cudaStream_t stream) const;

 private:
  void check_input_type(int32_t input, nvinfer1::DataType type) const;
  bool is_channels_last(int32_t input, const Desc& tensor) const;
  bool takes_format(int32_t input, const Desc& tensor) const;
  Tensors with_sizes(Tensors inputs) const;
  Tensors read(const Desc* inputs) const;

  Node node_;
  int32_t input_count_ = 0;  // without the size inputs
};

}  // namespace opgraft::trt
