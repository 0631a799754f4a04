#include "tensorrt/layer.h"

#include <algorithm>

#include "core/error.h"

namespace opgraft::trt {
namespace {

void check_rank(int32_t rank) {
  if (rank < 0 || rank > nvinfer1::Dims::MAX_DIMS) refuse("a tensor has the invalid rank ", rank);
}

using From = nvinfer1::DataType;
constexpr std::pair<From, DataType> kTypes[] = {
    {From::kFLOAT, DataType::kFloat32}, {From::kHALF, DataType::kFloat16},
    {From::kBF16, DataType::kBFloat16}, {From::kINT8, DataType::kInt8},
    {From::kUINT8, DataType::kUInt8},   {From::kBOOL, DataType::kBool},
    {From::kINT32, DataType::kInt32},   {From::kINT64, DataType::kInt64}};

DataType from_tensorrt(From type) {
  for (const auto& [from, to] : kTypes) {
    if (from == type) return to;
  }
  return DataType::kUnknown;
}

Shape from_tensorrt(const nvinfer1::Dims& dims) {
  check_rank(dims.nbDims);
  return Shape(dims.d, dims.d + dims.nbDims);
}

Shape from_tensorrt(const nvinfer1::DimsExprs& dims) {
  check_rank(dims.nbDims);
  Shape shape;
  for (int32_t i = 0; i < dims.nbDims; ++i) {
    shape.push_back(dims.d[i] && dims.d[i]->isConstant() ? dims.d[i]->getConstantValue() : -1);
  }
  return shape;
}

DataType carried(DataType type) { return type == DataType::kBool ? DataType::kFloat16 : type; }

void check_address(const TensorInfo& tensor) {
  if (!tensor.data && element_count("a tensor", tensor.shape) > 0) {
    refuse("the tensor of shape ", describe(tensor.shape),
           " has no address; set it before running");
  }
}

}  // namespace

Layer::Layer(Node node) : node_(std::move(node)) {
  for (const InputRule& rule : node_.description().inputs) input_count_ += rule.sizes == 0;
}

void Layer::check_counts(const void* inputs, int32_t given_inputs, const void* outputs,
                         int32_t given_outputs) const {
  // TensorRT does not document whether it counts the size inputs.
  const bool inputs_fit = given_inputs == input_count() ||
                          given_inputs == static_cast<int32_t>(node_.description().inputs.size());
  if (!inputs_fit || given_outputs != output_count() || !inputs || !outputs) {
    refuse("the layer must have ", input_count(), " input(s) and ", output_count(),
           " output(s), got ", given_inputs, " and ", given_outputs);
  }
}

Tensors Layer::with_sizes(Tensors inputs) const {
  const std::vector<InputRule>& rules = node_.description().inputs;
  while (inputs.size() < rules.size()) {
    inputs.push_back({DataType::kInt64, {static_cast<int64_t>(rules[inputs.size()].sizes)}});
  }
  return inputs;
}

Tensors Layer::read(const Desc* inputs) const {
  Tensors known;
  for (int32_t i = 0; i < input_count_; ++i) {
    known.push_back({from_tensorrt(inputs[i].type), from_tensorrt(inputs[i].dims)});
    known.back().channels_last = is_channels_last(i, inputs[i]);
  }
  return with_sizes(std::move(known));
}

// kHWC8 pads the channels to a multiple of 8. Without padding, it is the kernels' channels-last.
bool Layer::is_channels_last(int32_t input, const Desc& tensor) const {
  return node_.description().inputs[input].may_be_channels_last &&
         tensor.format == nvinfer1::TensorFormat::kHWC8 && tensor.type == From::kHALF &&
         tensor.dims.nbDims == 4 && tensor.dims.d[1] > 0 && tensor.dims.d[1] % 8 == 0;
}

bool Layer::takes_format(int32_t input, const Desc& tensor) const {
  return tensor.format == nvinfer1::TensorFormat::kLINEAR || is_channels_last(input, tensor);
}

bool Layer::supports_input(int32_t input, const nvinfer1::DynamicPluginTensorDesc* tensors) const {
  const Desc& tensor = tensors[input].desc;
  if (input < input_count_) check_input_type(input, tensor.type);
  // One layout for all that have a choice, or TensorRT would time every mixture.
  const std::vector<InputRule>& rules = node_.description().inputs;
  const bool follows =
      input > 0 && rules[input].may_be_channels_last && rules[input - 1].may_be_channels_last;
  return takes_format(input, tensor) &&
         (!follows || tensor.format == tensors[input - 1].desc.format);
}

void Layer::check_input_type(int32_t input, nvinfer1::DataType type) const {
  node_.check_input_type(static_cast<size_t>(input), from_tensorrt(type));
}

nvinfer1::DataType Layer::output_type(int32_t output, const nvinfer1::DataType* inputs) const {
  Tensors known;
  for (int32_t i = 0; i < input_count_; ++i) {
    check_input_type(i, inputs[i]);
    known.push_back({from_tensorrt(inputs[i])});
  }
  const DataType type = carried(node_.output_type(static_cast<size_t>(output), known));
  for (const auto& [theirs, ours] : kTypes) {
    if (ours == type) return theirs;
  }
  refuse("TensorRT has no ", describe(type));
}

void Layer::output_shapes(const nvinfer1::DimsExprs* inputs, const nvinfer1::DimsExprs* sizes,
                          int32_t size_count, nvinfer1::DimsExprs* outputs,
                          nvinfer1::IExprBuilder& builder) const {
  const std::vector<InputRule>& rules = node_.description().inputs;
  for (int32_t i = 0; i + input_count_ < static_cast<int32_t>(rules.size()); ++i) {
    const InputRule& rule = rules[i + input_count_];
    if (i >= size_count || !sizes || sizes[i].nbDims != static_cast<int32_t>(rule.sizes)) {
      refuse(rule.name, " must be a shape input of ", rule.sizes,
             " values; list it in the node's tensorrt_plugin_shape_input_indices");
    }
  }
  Tensors known;
  for (int32_t i = 0; i < input_count_; ++i)
    known.push_back({DataType::kUnknown, from_tensorrt(inputs[i])});
  for (const ShapeRule& rule : node_.shape_rules(with_sizes(std::move(known)))) {
    nvinfer1::DimsExprs& dims = *outputs++;
    check_rank(static_cast<int32_t>(rule.size()));
    dims.nbDims = 0;
    for (const auto& [source, input, number] : rule) {
      dims.d[dims.nbDims++] = source == Extent::kConstant ? builder.constant(number)
                              : source == Extent::kAxis   ? inputs[input].d[number]
                                                          : sizes[input - input_count_].d[number];
    }
  }
}

void Layer::check_inputs(const Desc* inputs) const { node_.infer(read(inputs)); }

size_t Layer::workspace_bytes(const Desc* inputs, const Desc* outputs) const {
  Call largest{read(inputs), {}};
  for (int32_t i = 0; i < output_count(); ++i) {
    largest.outputs.push_back({from_tensorrt(outputs[i].type), from_tensorrt(outputs[i].dims)});
  }
  return node_.kernels().workspace_bytes(largest);
}

void Layer::enqueue(const Desc* inputs, const Desc* outputs, const void* const* input_data,
                    void* const* output_data, void* workspace, cudaStream_t stream) const {
  if (!inputs || !outputs || !input_data || !output_data) refuse("enqueue got a null array");
  Call call = node_.plan(read(inputs));
  for (int32_t i = 0; i < input_count_; ++i) {
    call.inputs[i].data = const_cast<void*>(input_data[i]);
    check_address(call.inputs[i]);
    if (!takes_format(i, inputs[i])) {
      refuse(node_.description().inputs[i].name, " has a format that the plugin did not offer");
    }
  }
  for (int32_t i = 0; i < output_count(); ++i) {
    const TensorInfo given{from_tensorrt(outputs[i].type), from_tensorrt(outputs[i].dims),
                           output_data[i]};
    const TensorInfo& planned = call.outputs[i];
    const auto fits = [](int64_t actual, int64_t wanted) {
      return wanted < 0 ? actual >= 0 : actual == wanted;
    };
    if (given.type != carried(planned.type) ||
        !std::equal(given.shape.begin(), given.shape.end(), planned.shape.begin(),
                    planned.shape.end(), fits)) {
      refuse("an output must be ", describe(carried(planned.type)), " ", describe(planned.shape),
             ", got ", describe(given.type), " ", describe(given.shape));
    }
    call.outputs[i] = given;
  }
  // The kernels skip a later output that has no address, as one that nothing reads may have.
  check_address(call.outputs[0]);
  if (!workspace && node_.kernels().workspace_bytes(call) > 0) refuse("enqueue got no workspace");
  call.workspace = workspace;
  node_.kernels().run_on_cuda(call, stream);
}

}  // namespace opgraft::trt
