// Converts between TensorRT's plugin fields and the core's attributes.
#pragma once

#include <NvInferRuntime.h>

#include <deque>
#include <string>
#include <vector>

#include "core/attributes.h"

namespace opgraft::trt {

// Stored in every engine as the field `format_version`. Raise it when a field changes its meaning,
// and keep reading the earlier ones.
inline constexpr int32_t kFormatVersion = 1;

// Copies the values, since a field's data is temporary. Refuses a newer format version.
Attributes read_fields(const nvinfer1::PluginFieldCollection* fields);

// A field collection that owns its data.
class FieldList {
 public:
  // The names and types alone, for a creator.
  explicit FieldList(const std::vector<OptionRule>& rules);
  // The same fields with values, and the format version, for serialisation.
  FieldList(const std::vector<OptionRule>& rules, const Attributes& values);
  FieldList(const FieldList&) = delete;
  FieldList& operator=(const FieldList&) = delete;

  const nvinfer1::PluginFieldCollection* collection() const { return &collection_; }

  // "name=value ...", for logs and TensorRT's engine inspector.
  const std::string& summary() const { return summary_; }

 private:
  template <typename Stored, typename Values>
  void add(const char* name, nvinfer1::PluginFieldType type, const Values& values);

  std::deque<std::vector<char>> storage_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_{};
  std::string summary_;
};

}  // namespace opgraft::trt
