#include "onnxruntime/kernel.h"

#include "core/node.h"

namespace opgraft::ort {
namespace {

// What a session keeps for a node. It never changes, so many threads may run it.
struct Instance {
  Node node;
  bool on_host;
};

const Kernel& kernel_of(const OrtCustomOp* op) { return *static_cast<const Kernel*>(op); }
const Description& describe(const OrtCustomOp* op) { return *kernel_of(op).description; }

void compute(const Instance& instance, OrtKernelContext* context) {
  const Node& node = instance.node;
  Tensors inputs(node.description().inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = read_input(context, i);
  Call call = node.plan(std::move(inputs));
  if (instance.on_host) node.check_fits_in_memory(call.outputs);
  const size_t workspace = node.kernels().workspace_bytes(call);
  const OrtMemoryInfo* place = nullptr;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    Ort::UnownedValue output = allocate_output(context, i, call.outputs[i].shape);
    call.outputs[i].data = output.GetTensorMutableRawData();
    if (workspace) place = output.GetTensorMemoryInfo();
  }
  const Scratch scratch(context, workspace, place, instance.on_host);
  call.workspace = scratch.data();
  if (instance.on_host) return node.kernels().run_on_cpu(call, SessionExecutor(context));
  void* const stream = Ort::KernelContext(context).GetGPUComputeStream();
  node.kernels().run_on_cuda(call, static_cast<Stream>(stream));
}

// Unless it is told otherwise, ORT gives an output of open type that of the last such input.
bool type_is_guessed_right(const Description& description, size_t output) {
  const OutputRule& rule = description.outputs[output];
  const auto after = static_cast<size_t>(rule.like_input + 1);
  const bool like_last = after == description.inputs.size() || description.inputs[after].sizes;
  return !rule.type_option && (rule.like_input < 0 || like_last);
}

void infer_shapes(const Description& description, const OrtShapeInferContext* context) {
  const Node node(description, read_attributes(context, description.options));
  std::vector<SymbolicShape> inputs;
  Tensors known;
  for (size_t i = 0; i < description.inputs.size(); ++i) {
    const SymbolicShape& input = inputs.emplace_back(read_input_shape(context, i));
    // ORT shows an unknown rank as rank 0, so a scalar's shape is left open too.
    if (input.extents.empty()) return;
    known.push_back({input.type, input.extents});
  }
  const std::vector<ShapeRule> rules = node.shape_rules(known);
  for (size_t i = 0; i < rules.size(); ++i) {
    SymbolicShape shape{node.output_type(i, known), {}, {}};
    bool computed = false;
    for (const auto& [source, input, number] : rules[i]) {
      computed |= source == Extent::kConstant && number < 0;
      const bool copied = source == Extent::kAxis;
      shape.extents.push_back(copied                    ? inputs[input].extents[number]
                              : source == Extent::kSize ? -1
                                                        : number);
      shape.names.push_back(copied ? inputs[input].names[number] : "");
    }
    write_output_shape(context, i, shape, computed || !type_is_guessed_right(description, i));
  }
}

}  // namespace

Kernel::Kernel(const Description& operator_description, bool runs_on_host)
    : OrtCustomOp{}, description(&operator_description), on_host(runs_on_host) {
  version = kApiVersion;
  GetName = [](const OrtCustomOp* op) { return describe(op).op_type; };
  GetExecutionProviderType = [](const OrtCustomOp* op) {
    return kernel_of(op).on_host ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return 1; };
  GetInputTypeCount = [](const OrtCustomOp* op) { return describe(op).inputs.size(); };
  GetOutputTypeCount = [](const OrtCustomOp* op) { return describe(op).outputs.size(); };
  // Tensors may be of any type, so that the core's checks word the error for a wrong one.
  GetInputType = [](const OrtCustomOp* op, size_t i) {
    return describe(op).inputs[i].sizes ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
                                        : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };
  GetOutputType = [](const OrtCustomOp* op, size_t i) {
    const OutputRule& rule = describe(op).outputs[i];
    const bool fixed = rule.like_input < 0 && !rule.type_option;
    return static_cast<ONNXTensorElementDataType>(fixed ? rule.type : DataType::kUnknown);
  };
  GetInputMemoryType = [](const OrtCustomOp* op, size_t i) {
    return describe(op).inputs[i].sizes ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  GetOutputCharacteristic = GetInputCharacteristic;
  CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                      void** made) {
    return as_status(describe(op).op_type, [&] {
      *made = new Instance{Node(describe(op), read_attributes(info, describe(op).options)),
                           kernel_of(op).on_host};
    });
  };
  KernelDestroy = [](void* made) { delete static_cast<Instance*>(made); };
  KernelComputeV2 = [](void* made, OrtKernelContext* context) {
    const Instance& instance = *static_cast<const Instance*>(made);
    return as_status(instance.node.description().op_type, [&] { compute(instance, context); });
  };
  InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* context) -> OrtStatus* {
    // ORT drops an error from here. The kernel makes the same checks and reports them.
    Ort::Status(as_status(describe(op).op_type, [&] { infer_shapes(describe(op), context); }));
    return nullptr;
  };
}

}  // namespace opgraft::ort
