#include "onnxruntime/api.h"

#include <atomic>
#include <new>
#include <optional>

namespace opgraft::ort {
namespace {

bool succeeded(OrtStatus* status) { return Ort::Status(status).IsOK(); }

template <typename T, typename GetOne, typename GetMany>
std::vector<T> read_numbers(const OrtKernelInfo* info, const char* name, GetOne one, GetMany many) {
  if (T value; succeeded(one(info, name, &value))) return {value};
  size_t length = 0;
  if (!succeeded(many(info, name, nullptr, &length)) || length == 0) return {};
  std::vector<T> values(length);
  Ort::ThrowOnError(many(info, name, values.data(), &length));
  return values;
}

// A wrong type fails just as a missing name does. Every type is tried, so that a mistyped
// attribute reaches the checks instead of silently taking its default.
std::optional<Attribute> read_attribute(const OrtKernelInfo* info, const char* name) {
  const OrtApi& api = Ort::GetApi();
  const Integers integers = read_numbers<int64_t>(info, name, api.KernelInfoGetAttribute_int64,
                                                  api.KernelInfoGetAttributeArray_int64);
  if (!integers.empty()) return integers;
  const auto floats = read_numbers<float>(info, name, api.KernelInfoGetAttribute_float,
                                          api.KernelInfoGetAttributeArray_float);
  if (!floats.empty()) return Reals(floats.begin(), floats.end());
  if (size_t size = 0; succeeded(api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
    return Ort::ConstKernelInfo(info).GetAttribute<std::string>(name);
  }
  Ort::AllocatorWithDefaultOptions allocator;
  if (OrtValue* raw; succeeded(api.KernelInfoGetAttribute_tensor(info, name, allocator, &raw))) {
    const Ort::Value tensor(raw);
    const auto layout = tensor.GetTensorTypeAndShapeInfo();
    if (layout.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE) return std::string();
    const double* values = tensor.GetTensorData<double>();
    return Reals(values, values + layout.GetElementCount());
  }
  if (size_t length = 0;
      succeeded(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &length))) {
    return Integers();
  }
  return std::nullopt;
}

template <typename T>
std::vector<T> read_numbers(const OrtOpAttr* attribute, OrtOpAttrType one, OrtOpAttrType many,
                            size_t most) {
  std::vector<T> values(most);
  size_t bytes = 0;
  const auto read = [&](OrtOpAttrType type) {
    return succeeded(
        Ort::GetApi().ReadOpAttr(attribute, type, values.data(), most * sizeof(T), &bytes));
  };
  values.resize(read(one) || read(many) ? bytes / sizeof(T) : 0);
  return values;
}

}  // namespace

TensorInfo read_input(OrtKernelContext* context, size_t index) {
  const Ort::ConstValue value = Ort::KernelContext(context).GetInput(index);
  const auto layout = value.GetTensorTypeAndShapeInfo();
  return {static_cast<DataType>(layout.GetElementType()), layout.GetShape(),
          const_cast<void*>(value.GetTensorRawData())};
}

Ort::UnownedValue allocate_output(OrtKernelContext* context, size_t index, const Shape& shape) {
  Ort::UnownedValue value = Ort::KernelContext(context).GetOutput(index, shape);
  if (!value) throw std::runtime_error("the node must name every output");
  return value;
}

Attributes read_attributes(const OrtKernelInfo* info, const std::vector<OptionRule>& rules) {
  Attributes attributes;
  const auto look_for = [&](const char* name) {
    if (auto attribute = read_attribute(info, name)) attributes.emplace(name, *attribute);
  };
  for (const OptionRule& rule : rules) look_for(rule.name);
  for (const char* name : kWatchedAttributes) look_for(name);
  return attributes;
}

SymbolicShape read_input_shape(const OrtShapeInferContext* context, size_t index) {
  OrtTensorTypeAndShapeInfo* borrowed = nullptr;
  Ort::ThrowOnError(Ort::GetApi().ShapeInferContext_GetInputTypeShape(context, index, &borrowed));
  const Ort::ConstTensorTypeAndShapeInfo info(borrowed);
  SymbolicShape shape{static_cast<DataType>(info.GetElementType()), info.GetShape(), {}};
  shape.names.assign(shape.extents.size(), "");
  if (!shape.names.empty()) info.GetSymbolicDimensions(shape.names.data(), shape.names.size());
  return shape;
}

void write_output_shape(const OrtShapeInferContext* context, size_t index, SymbolicShape shape,
                        bool always) {
  const OrtApi& api = Ort::GetApi();
  // ORT would record an unnamed unknown extent as the size -1, so such a shape is left open.
  std::vector<std::string> made_up(shape.extents.size());
  for (size_t i = 0; i < shape.extents.size(); ++i) {
    if (shape.extents[i] >= 0 || *shape.names[i]) continue;
    if (!always) return;
    // ORT takes extents of one name to be equal.
    static std::atomic<uint64_t> names_given{0};
    made_up[i] = "opgraft_extent_" + to_text(names_given++);
    shape.names[i] = made_up[i].c_str();
  }
  OrtTensorTypeAndShapeInfo* raw = nullptr;
  Ort::ThrowOnError(api.CreateTensorTypeAndShapeInfo(&raw));
  const Ort::TensorTypeAndShapeInfo owner(raw);
  Ort::ThrowOnError(
      api.SetTensorElementType(raw, static_cast<ONNXTensorElementDataType>(shape.type)));
  Ort::ThrowOnError(api.SetDimensions(raw, shape.extents.data(), shape.extents.size()));
  Ort::ThrowOnError(api.SetSymbolicDimensions(raw, shape.names.data(), shape.names.size()));
  Ort::ThrowOnError(api.ShapeInferContext_SetOutputTypeShape(context, index, raw));
}

Attributes read_attributes(const OrtShapeInferContext* context,
                           const std::vector<OptionRule>& rules) {
  Attributes attributes;
  for (const OptionRule& rule : rules) {
    const OrtOpAttr* found = nullptr;
    if (!succeeded(Ort::GetApi().ShapeInferContext_GetAttribute(context, rule.name, &found)) ||
        !found) {
      continue;
    }
    // A tensor cannot be read here, so no shape may depend on a float64 option.
    if (rule.kind == OptionRule::kInteger) {
      attributes[rule.name] =
          read_numbers<int64_t>(found, ORT_OP_ATTR_INT, ORT_OP_ATTR_INTS, rule.most);
    } else if (rule.kind == OptionRule::kFloat32) {
      const auto floats =
          read_numbers<float>(found, ORT_OP_ATTR_FLOAT, ORT_OP_ATTR_FLOATS, rule.most);
      attributes[rule.name] = Reals(floats.begin(), floats.end());
    }
  }
  return attributes;
}

Scratch::Scratch(OrtKernelContext* context, size_t bytes, const OrtMemoryInfo* place,
                 bool on_host) {
  if (bytes == 0) return;
  const OrtApi& api = Ort::GetApi();
  OrtAllocator* allocator = nullptr;
  Ort::ThrowOnError(api.KernelContext_GetAllocator(context, place, &allocator));
  allocator_.reset(allocator);
  // The CPU has no stream, without which GetScratchBuffer crashes in older versions, such as 1.22.
  if (on_host) {
    data_ = allocator->Alloc(allocator, bytes);
  } else {
    Ort::ThrowOnError(api.KernelContext_GetScratchBuffer(context, place, bytes, &data_));
  }
  if (!data_) throw std::bad_alloc();
}

Scratch::~Scratch() {
  if (data_) allocator_->Free(allocator_.get(), data_);
}

}  // namespace opgraft::ort
