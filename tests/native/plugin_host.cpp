#include "plugin_host.h"

#include <algorithm>
#include <utility>

#include "card.h"

using namespace nvinfer1;
using opgraft::Shape;

extern "C" void setLoggerFinder(ILoggerFinder* finder) noexcept;
extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) noexcept;

namespace {

struct Logger final : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) errors += message;
  }
  std::string errors;
} logger;

struct Finder final : ILoggerFinder {
  ILogger* findLogger() override { return &logger; }
} finder;

struct Extent final : IDimensionExpr, apiv::VDimensionExpr {
  Extent(int64_t value_, bool constant_) : value(value_), constant(constant_) { mImpl = this; }
  bool isConstant() const override { return constant; }
  int64_t getConstantValue() const override { return constant ? value : INT64_MIN; }
  bool isSizeTensor() const override { return false; }
  int64_t value;
  bool constant;
};

struct Expressions final : IExprBuilder, apiv::VExprBuilder {
  Expressions() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) override {
    return &extents.emplace_back(value, true);
  }
  const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&,
                                  const IDimensionExpr&) override {
    std::abort();
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                          const IDimensionExpr&) override {
    std::abort();
  }
  std::deque<Extent> extents;
};

constexpr std::pair<opgraft::DataType, DataType> kTypes[] = {
    {opgraft::DataType::kFloat32, DataType::kFLOAT}, {opgraft::DataType::kFloat16, DataType::kHALF},
    {opgraft::DataType::kBFloat16, DataType::kBF16}, {opgraft::DataType::kUInt8, DataType::kUINT8},
    {opgraft::DataType::kBool, DataType::kBOOL},     {opgraft::DataType::kInt8, DataType::kINT8},
    {opgraft::DataType::kInt32, DataType::kINT32},   {opgraft::DataType::kInt64, DataType::kINT64}};

size_t field_bytes(PluginFieldType type) {
  if (type == PluginFieldType::kINT64 || type == PluginFieldType::kFLOAT64) return 8;
  return type == PluginFieldType::kINT32 || type == PluginFieldType::kFLOAT32 ? 4 : 1;
}

// Returns the outputs, and then the workspace.
std::vector<Buffer> negotiate_outputs(const PluginPtr& plugin, const std::vector<Buffer>& inputs,
                                      const std::vector<Shape>& sizes) {
  IPluginV3OneBuild& build = build_side(plugin);
  const int32_t input_count = static_cast<int32_t>(inputs.size()),
                output_count = build.getNbOutputs();
  std::vector<DataType> input_types, output_types(output_count);
  std::vector<Shape> shapes;
  std::vector<DynamicPluginTensorDesc> tensors;
  for (const Buffer& input : inputs) {
    const PluginTensorDesc desc = describe_tensor(input.info);
    input_types.push_back(desc.type);
    shapes.push_back(input.info.shape);
    tensors.push_back({desc, desc.dims, desc.dims, desc.dims});
    // A format that packs the channels needs their number.
    for (int32_t axis = 0; axis < desc.dims.nbDims; ++axis) {
      if (axis != 1 || !input.info.channels_last) tensors.back().desc.dims.d[axis] = -1;
    }
  }
  EXPECT(build.getOutputDataTypes(output_types.data(), output_count, input_types.data(),
                                  input_count) == 0);
  const std::vector<Shape> output_shapes = infer_shapes(plugin, shapes, true, sizes);
  EXPECT(output_shapes.size() == output_types.size() &&
         output_shapes == infer_shapes(plugin, shapes, false, sizes));

  std::vector<Buffer> outputs;
  for (int32_t i = 0; i < output_count; ++i) {
    for (const auto& [ours, theirs] : kTypes) {
      if (theirs == output_types[i])
        outputs.emplace_back(opgraft::TensorInfo{ours, output_shapes[i]});
    }
    const PluginTensorDesc desc = describe_tensor(outputs.at(i).info);
    tensors.push_back({desc, desc.dims, desc.dims, desc.dims});
  }
  for (int32_t position = 0; position < input_count + output_count; ++position) {
    // Entries past `position` do not exist, so ASan reports a read of one.
    std::vector<DynamicPluginTensorDesc> visible(tensors.begin(), tensors.begin() + position + 1);
    EXPECT(build.supportsFormatCombination(position, visible.data(), input_count, output_count));
    visible.back().desc.format = TensorFormat::kCHW4;
    EXPECT(!build.supportsFormatCombination(position, visible.data(), input_count, output_count));
  }
  EXPECT(build.configurePlugin(tensors.data(), input_count, &tensors[input_count], output_count) ==
         0);
  // The same, if TensorRT counts the size inputs among the others.
  std::vector<DynamicPluginTensorDesc> counted = tensors;
  for (const Shape& size : sizes) {
    const auto desc =
        describe_tensor({opgraft::DataType::kInt64, {static_cast<int64_t>(size.size())}});
    counted.insert(counted.end() - output_count, {desc, desc.dims, desc.dims, desc.dims});
  }
  const auto all_inputs = static_cast<int32_t>(counted.size()) - output_count;
  for (int32_t position = 0; position < all_inputs + output_count; ++position) {
    EXPECT(build.supportsFormatCombination(position, counted.data(), all_inputs, output_count));
  }
  EXPECT(build.configurePlugin(counted.data(), all_inputs, &counted[all_inputs], output_count) ==
         0);
  const size_t workspace =
      build.getWorkspaceSize(tensors.data(), input_count, &tensors[input_count], output_count);
  outputs.emplace_back(
      opgraft::TensorInfo{opgraft::DataType::kUInt8, {static_cast<int64_t>(workspace)}});
  return outputs;
}

}  // namespace

std::string take_errors() { return std::exchange(logger.errors, ""); }

IPluginCreatorV3One& creator(const std::string& name) {
  setLoggerFinder(&finder);
  int32_t count = 0;
  IPluginCreatorInterface* const* creators = getCreators(count);
  for (int32_t i = 0; i < count; ++i) {
    auto* candidate = static_cast<IPluginCreatorV3One*>(creators[i]);
    if (name == candidate->getPluginName()) return *candidate;
  }
  std::abort();
}

Fields::Fields(const opgraft::Attributes& attributes) {
  for (const auto& [name, attribute] : attributes) {
    if (const auto* integers = std::get_if<opgraft::Integers>(&attribute)) {
      const std::vector<int32_t> values(integers->begin(), integers->end());
      add(name, PluginFieldType::kINT32, values.data(), static_cast<int32_t>(values.size()));
    } else if (const auto* reals = std::get_if<opgraft::Reals>(&attribute)) {
      const std::vector<float> values(reals->begin(), reals->end());
      add(name, PluginFieldType::kFLOAT32, values.data(), static_cast<int32_t>(values.size()));
    } else {
      const auto& text = std::get<std::string>(attribute);
      add(name, PluginFieldType::kCHAR, text.c_str(), static_cast<int32_t>(text.size() + 1));
    }
  }
}

Fields::Fields(const PluginFieldCollection& source) {
  for (int32_t i = 0; i < source.nbFields; ++i) {
    const PluginField& field = source.fields[i];
    add(field.name, field.type, field.data, field.length);
  }
}

void Fields::add(const std::string& name, PluginFieldType type, const void* data, int32_t length) {
  const char* bytes = static_cast<const char*>(data);
  data_.emplace_back(bytes, bytes + (data && length > 0 ? length * field_bytes(type) : 0));
  fields_.emplace_back(names_.emplace_back(name).c_str(), data_.back().data(), type, length);
}

PluginPtr Fields::create(const std::string& plugin, TensorRTPhase phase) const {
  const PluginFieldCollection collection{static_cast<int32_t>(fields_.size()), fields_.data()};
  return PluginPtr(creator(plugin).createPlugin("layer", &collection, phase));
}

IPluginV3OneBuild& build_side(const PluginPtr& plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime_side(const PluginPtr& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

PluginTensorDesc describe_tensor(const opgraft::TensorInfo& info) {
  PluginTensorDesc desc{};
  desc.format = info.channels_last ? TensorFormat::kHWC8 : TensorFormat::kLINEAR;
  desc.type = DataType::kFP8;
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == info.type) desc.type = theirs;
  }
  for (const int64_t extent : info.shape) desc.dims.d[desc.dims.nbDims++] = extent;
  return desc;
}

std::vector<Shape> infer_shapes(const PluginPtr& plugin, const std::vector<Shape>& inputs,
                                bool symbolic, const std::vector<Shape>& sizes) {
  Expressions expressions;
  const auto express = [&](const std::vector<Shape>& shapes) {
    std::vector<DimsExprs> all(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      for (const int64_t extent : shapes[i]) {
        all[i].d[all[i].nbDims++] = &expressions.extents.emplace_back(extent, !symbolic);
      }
    }
    return all;
  };
  std::vector<DimsExprs> in = express(inputs), values = express(sizes),
                         out(build_side(plugin).getNbOutputs());
  if (build_side(plugin).getOutputShapes(in.data(), static_cast<int32_t>(in.size()), values.data(),
                                         static_cast<int32_t>(values.size()), out.data(),
                                         static_cast<int32_t>(out.size()), expressions) != 0) {
    return {};
  }
  std::vector<Shape> shapes;
  for (const DimsExprs& dims : out) {
    Shape& shape = shapes.emplace_back();
    for (int32_t i = 0; i < dims.nbDims; ++i)
      shape.push_back(static_cast<const Extent*>(dims.d[i])->value);
  }
  return shapes;
}

std::vector<Buffer> live_whole_life(const char* name, opgraft::Attributes attributes,
                                    std::vector<Buffer> inputs) {
  // As the parser does, this takes the size inputs out of the list, and their names off the fields.
  std::vector<Shape> sizes;
  if (const auto listed = attributes.extract("tensorrt_plugin_shape_input_indices")) {
    const auto& indices = std::get<opgraft::Integers>(listed.mapped());
    for (const int64_t index : indices) {
      const int64_t* values = inputs.at(index).as<int64_t>();
      sizes.emplace_back(values, values + inputs[index].info.shape.at(0));
    }
    inputs.erase(inputs.begin() + indices.front(), inputs.end());
  }
  // Each step destroys what the one before it made, so ASan reports any pointer that was kept.
  PluginPtr plugin = Fields(attributes).create(name);
  EXPECT(plugin);
  plugin.reset(plugin->clone());
  std::vector<Buffer> outputs = negotiate_outputs(plugin, inputs, sizes);
  const Buffer workspace = std::move(outputs.back());
  outputs.pop_back();
  {
    const Fields stored(*runtime_side(plugin).getFieldsToSerialize());
    plugin.reset();
    plugin = stored.create(name, TensorRTPhase::kRUNTIME);
  }
  plugin.reset(runtime_side(plugin).attachToContext(nullptr));

  std::vector<PluginTensorDesc> in, out;
  for (const Buffer& input : inputs) in.push_back(describe_tensor(input.info));
  for (const Buffer& output : outputs) out.push_back(describe_tensor(output.info));
  IPluginV3OneRuntime& runtime = runtime_side(plugin);
  const auto run = [&](const std::vector<PluginTensorDesc>& from,
                       const std::vector<PluginTensorDesc>& to, size_t outputs_read) {
    EXPECT(runtime.onShapeChange(from.data(), static_cast<int32_t>(from.size()), to.data(),
                                 static_cast<int32_t>(to.size())) == 0);
    return run_on_card(inputs, outputs, workspace, [&](void* const* data, cudaStream_t stream) {
      void* const scratch = data[from.size() + to.size()];
      std::vector<void*> results(to.size());
      std::copy_n(data + from.size(), outputs_read, results.begin());
      EXPECT(runtime.enqueue(from.data(), to.data(), data, results.data(), scratch, stream) == 0);
    });
  };
  // An empty batch first, so that the real run follows a change of shape.
  if (in[0].dims.nbDims > 0) {
    auto empty_in = in, empty_out = out;
    for (auto* side : {&empty_in, &empty_out}) {
      for (PluginTensorDesc& desc : *side) desc.dims.d[0] = 0;
    }
    EXPECT(run(empty_in, empty_out, out.size()) == 0);
  }
  // An output that nothing reads may have no address.
  const Buffer& first = outputs[0];
  if (out.size() > 1) run(in, out, 1);
  const std::string alone(first.data, first.bytes);
  std::memset(first.data, 0xff, first.bytes);
  const size_t launches = run(in, out, out.size());
  EXPECT(out.size() == 1 || alone == std::string(first.data, first.bytes));
  const auto has_elements = [](const Buffer& output) { return output.bytes > 0; };
  EXPECT((launches > 0) == std::any_of(outputs.begin(), outputs.end(), has_elements));
  EXPECT(take_errors().empty());
  return outputs;
}
