#include "tensorrt/fields.h"

#include <cstdio>
#include <cstring>

#include "core/error.h"

namespace opgraft::trt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

constexpr char kVersionField[] = "format_version";
constexpr int32_t kMaxFields = 64;
constexpr int32_t kMaxFieldLength = 256;

// The data need not be aligned.
template <typename Stored, typename Values>
Values copy_values(const PluginField& field) {
  Values values;
  for (int32_t i = 0; i < field.length; ++i) {
    Stored value;
    std::memcpy(&value, static_cast<const char*>(field.data) + i * sizeof value, sizeof value);
    values.push_back(value);
  }
  return values;
}

// The parser sends integers as int32 whatever the creator declares, so every width is taken.
Attribute read_field(const PluginField& field) {
  if (field.length < 0 || field.length > kMaxFieldLength || (field.length > 0 && !field.data)) {
    refuse("field '", field.name, "' has no data or the bad length ", field.length);
  }
  if (field.type == PluginFieldType::kINT32) return copy_values<int32_t, Integers>(field);
  if (field.type == PluginFieldType::kINT64) return copy_values<int64_t, Integers>(field);
  if (field.type == PluginFieldType::kFLOAT32) return copy_values<float, Reals>(field);
  if (field.type == PluginFieldType::kFLOAT64) return copy_values<double, Reals>(field);
  if (field.type != PluginFieldType::kCHAR) return std::string();
  return std::string(copy_values<char, std::string>(field).c_str());  // without its NUL
}

}  // namespace

Attributes read_fields(const nvinfer1::PluginFieldCollection* fields) {
  if (!fields || fields->nbFields < 0 || fields->nbFields > kMaxFields ||
      (fields->nbFields > 0 && !fields->fields)) {
    refuse("the field collection is missing or damaged");
  }
  Attributes attributes;
  for (int32_t i = 0; i < fields->nbFields; ++i) {
    const PluginField& field = fields->fields[i];
    if (!field.name) refuse("field ", i, " has no name");
    if (!attributes.emplace(field.name, read_field(field)).second) {
      refuse("field '", field.name, "' is given twice");
    }
  }
  const Attribute& stored = attributes.emplace(kVersionField, Integers{1}).first->second;
  const int64_t version =
      read_integers(OptionRule::integer(kVersionField, 1, INT32_MAX, 1), stored)[0];
  if (version > kFormatVersion) {
    refuse("the engine holds format_version ", version, " and this library reads up to ",
           kFormatVersion, "; upgrade opgraft or rebuild the engine");
  }
  attributes.erase(kVersionField);
  return attributes;
}

template <typename Stored, typename Values>
void FieldList::add(const char* name, PluginFieldType type, const Values& values) {
  std::vector<char>& bytes = storage_.emplace_back(values.size() * sizeof(Stored));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto value = static_cast<Stored>(values[i]);
    std::memcpy(bytes.data() + i * sizeof value, &value, sizeof value);
    char text[32];
    std::snprintf(text, sizeof text, "%.10g", static_cast<double>(value));
    summary_ += (i > 0 ? "," : (summary_.empty() ? "" : " ") + to_text(name) + "=") + text;
  }
  fields_.emplace_back(name, bytes.data(), type, static_cast<int32_t>(values.size()));
  collection_.nbFields = static_cast<int32_t>(fields_.size());
  collection_.fields = fields_.data();
}

// TensorRT has no float64 tensors, so it has no use for float64 options.
FieldList::FieldList(const std::vector<OptionRule>& rules) {
  for (const OptionRule& rule : rules) {
    if (rule.kind == OptionRule::kInteger)
      add<int32_t>(rule.name, PluginFieldType::kINT32, Integers{});
    if (rule.kind == OptionRule::kFloat32)
      add<float>(rule.name, PluginFieldType::kFLOAT32, Reals{});
  }
}

FieldList::FieldList(const std::vector<OptionRule>& rules, const Attributes& values) {
  add<int32_t>(kVersionField, PluginFieldType::kINT32, Integers{kFormatVersion});
  for (const OptionRule& rule : rules) {
    if (rule.kind == OptionRule::kInteger) {
      add<int32_t>(rule.name, PluginFieldType::kINT32, std::get<Integers>(values.at(rule.name)));
    } else if (rule.kind == OptionRule::kFloat32) {
      add<float>(rule.name, PluginFieldType::kFLOAT32, std::get<Reals>(values.at(rule.name)));
    }
  }
}

}  // namespace opgraft::trt
