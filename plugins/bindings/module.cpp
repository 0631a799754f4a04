// opgraft._native: the core and the kernels for Python.
//
// Tensors arrive as addresses. NumPy and torch both give one for free, in every type and on every
// device, whereas a DLPack exchange costs more than a small call. The callers in operators/ and
// opgraft.torch own the memory and make it dense and aligned.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "bindings/memory.h"
#include "core/error.h"
#include "core/half.h"
#include "core/node.h"
#include "cpu/levels.h"
#include "cpu/thread_pool.h"
#include "operators/list.h"
#include "operators/paste_masks/call.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace opgraft {
namespace {

using Address = uintptr_t;
// Type, shape and address. While only shapes are asked for, the address may be 0.
using Layouts = std::vector<std::tuple<int32_t, Shape, Address>>;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

Tensors to_tensors(Layouts& layouts) {
  Tensors tensors;
  tensors.reserve(layouts.size());
  for (auto& [type, shape, address] : layouts) {
    tensors.push_back({static_cast<DataType>(type), std::move(shape), pointer(address)});
  }
  return tensors;
}

// Returns each output's type and shape, and the workspace's size.
auto plan(const Node& node, Layouts inputs, bool in_host_memory) {
  Call call = node.plan(to_tensors(inputs));
  if (in_host_memory) node.check_fits_in_memory(call.outputs);
  const size_t workspace = node.kernels().workspace_bytes(call);
  std::vector<std::pair<int32_t, Shape>> outputs;
  for (TensorInfo& output : call.outputs) {
    outputs.emplace_back(static_cast<int32_t>(output.type), std::move(output.shape));
  }
  return std::pair(std::move(outputs), workspace);
}

// Returns each output's type, and each of its extents as (input, position), or (none, constant).
auto shape_rules(const Node& node, Layouts layouts) {
  const Tensors inputs = to_tensors(layouts), outputs = node.infer(inputs);
  std::vector<std::pair<int32_t, std::vector<std::pair<std::optional<size_t>, int64_t>>>> found;
  for (const ShapeRule& rule : node.shape_rules(inputs)) {
    const auto type = static_cast<int32_t>(outputs[found.size()].type);
    auto& extents = found.emplace_back().second;
    found.back().first = type;
    for (const auto& [source, input, number] : rule) {
      extents.emplace_back(source == Extent::kConstant ? std::nullopt : std::optional(input),
                           number);
    }
  }
  return found;
}

// Handing the GIL over and taking it back would take longer than such a call.
bool is_small(const Call& call) {
  constexpr int64_t kElements = 1024;
  for (const Tensors* side : {&call.inputs, &call.outputs}) {
    for (const TensorInfo& tensor : *side) {
      if (element_count("a tensor", tensor.shape) > kElements) return false;
    }
  }
  return true;
}

// With no stream, the memory is on the host. `channels_last` lists the inputs that are.
void run(const Node& node, Layouts inputs, const std::vector<Address>& outputs, Address workspace,
         bool check, int threads, std::optional<Address> stream,
         const std::vector<size_t>& channels_last, bool zeroed) {
  Call call = node.plan(to_tensors(inputs));
  for (const size_t i : channels_last) call.inputs.at(i).channels_last = true;
  for (size_t i = 0; i < call.outputs.size(); ++i) call.outputs[i].data = pointer(outputs.at(i));
  call.workspace = pointer(workspace);
  call.outputs_zeroed = zeroed;
  std::optional<nb::gil_scoped_release> without_gil;
  if (stream || !is_small(call)) without_gil.emplace();
  if (stream) return node.kernels().run_on_cuda(call, static_cast<Stream>(pointer(*stream)));
  if (check) node.kernels().check_values(call);
  node.kernels().run_on_cpu(call, cpu::PoolExecutor(threads));
}

std::vector<std::string> run_lengths(const Node& paste_masks, Layouts inputs, int threads) {
  const Call call = paste_masks.plan(to_tensors(inputs));
  const nb::gil_scoped_release without_gil;
  return cpu::run_lengths(unpack_paste_masks(paste_masks.kernels(), call),
                          cpu::PoolExecutor(threads));
}

double round_to_type(double value, int32_t type) {
  return visit_float_type(static_cast<DataType>(type), [&](auto element) {
    return static_cast<double>(widen(round_to<decltype(element)>(value)));
  });
}

void raise_as(const char* name, const std::exception& error) {
  // A message may quote an environment variable, which need not be UTF-8.
  const nb::object text = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(nb::module_::import_("opgraft.errors").attr(name).ptr(), text.ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise_as("ArgumentError", error);
  } catch (const std::runtime_error& error) {
    raise_as("OpgraftError", error);
  }
}

// The fields are those of the classes in operators/base/record.py, in order.
nb::tuple describe_operator(const std::string& op_type) {
  const Description& description = find_operator(op_type);
  nb::list inputs, outputs, options;
  for (const InputRule& rule : description.inputs) {
    nb::list types;
    for (const DataType type : rule.types) types.append(describe(type));
    inputs.append(
        nb::make_tuple(rule.name, nb::tuple(types), rule.sizes, rule.may_be_channels_last));
  }
  const auto or_none = [](bool present, auto value) {
    return present ? nb::cast(value) : nb::none();
  };
  for (const OutputRule& rule : description.outputs) {
    outputs.append(nb::make_tuple(rule.name, or_none(rule.like_input < 0, describe(rule.type)),
                                  or_none(rule.like_input >= 0, rule.like_input),
                                  or_none(rule.type_option, rule.type_option)));
  }
  for (const OptionRule& rule : description.options) {
    constexpr const char* kKinds[] = {"int64", "float32", "float64"};
    options.append(nb::make_tuple(rule.name, kKinds[rule.kind], rule.most > 1,
                                  rule.missing_hint != nullptr, rule.fallback));
  }
  return nb::make_tuple(inputs, outputs, options, description.repeatable_inputs,
                        or_none(description.memory_remedy, description.memory_remedy));
}

}  // namespace
}  // namespace opgraft

NB_MODULE(_native, module) {
  using namespace opgraft;
  // Python caches options for the life of the process, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);

  nb::class_<Node>(module, "Node")
      .def(nb::new_([](const std::string& op_type, const Attributes& attributes) {
        return Node(find_operator(op_type), attributes);
      }))
      .def("options", [](const Node& node) { return node.options().all(); })
      .def("shape_rules", shape_rules)
      .def("plan", plan)
      .def("run", run, "inputs"_a, "outputs"_a, "workspace"_a, "check"_a, "threads"_a,
           "stream"_a.none(), "channels_last"_a = nb::tuple(), "zeroed"_a = false);
  module.def("describe", describe_operator);
  module.def("run_lengths", run_lengths);
  bind_memory(module);
  module.def("round_to_type", round_to_type);
  module.def("cpu_level",
             [] { return cpu::supported_levels()[static_cast<size_t>(cpu::active_level())]; });
  module.def("cpu_levels", cpu::supported_levels);
  module.attr("CUDA_VERSION") = OPGRAFT_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = OPGRAFT_CUDA_ARCHITECTURES;
  module.attr("ORT_HEADERS_VERSION") = OPGRAFT_ORT_HEADERS_VERSION;
  module.attr("TENSORRT_HEADERS_VERSION") = OPGRAFT_TENSORRT_HEADERS_VERSION;
}
