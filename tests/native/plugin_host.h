// Plays TensorRT's part towards a plugin.
#pragma once

#include <NvInferRuntime.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "buffer.h"
#include "core/attributes.h"

using PluginPtr = std::unique_ptr<nvinfer1::IPluginV3>;

// What the plugins have logged as errors since the last call.
std::string take_errors();

nvinfer1::IPluginCreatorV3One& creator(const std::string& name);

// Fields in memory of their own, as the parser sends them or an engine stores them.
class Fields {
 public:
  explicit Fields(const opgraft::Attributes& attributes = {});
  explicit Fields(const nvinfer1::PluginFieldCollection& source);
  void add(const std::string& name, nvinfer1::PluginFieldType type, const void* data,
           int32_t length);
  PluginPtr create(const std::string& plugin,
                   nvinfer1::TensorRTPhase phase = nvinfer1::TensorRTPhase::kBUILD) const;

 private:
  std::deque<std::string> names_;
  std::deque<std::vector<char>> data_;
  std::vector<nvinfer1::PluginField> fields_;
};

nvinfer1::IPluginV3OneBuild& build_side(const PluginPtr& plugin);
nvinfer1::IPluginV3OneRuntime& runtime_side(const PluginPtr& plugin);

nvinfer1::PluginTensorDesc describe_tensor(const opgraft::TensorInfo& info);

// Asks for the outputs' shapes with every input extent symbolic, or constant. Empty on failure.
std::vector<opgraft::Shape> infer_shapes(const PluginPtr& plugin,
                                         const std::vector<opgraft::Shape>& inputs, bool symbolic,
                                         const std::vector<opgraft::Shape>& sizes = {});

// Builds, serialises, destroys, makes again, attaches, changes shape and enqueues.
std::vector<Buffer> live_whole_life(const char* name, opgraft::Attributes attributes,
                                    std::vector<Buffer> inputs);
