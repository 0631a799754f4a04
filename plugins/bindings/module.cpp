// opgraft._native: the core and the kernels for Python.
//
// Tensors arrive as addresses. NumPy and torch both give one for free, in every type and on every
// device, whereas a DLPack exchange costs more than a small call. The callers in opgraft.ops and
// opgraft.torch own the memory and make it dense and aligned.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/memory.h"
#include "core/error.h"
#include "core/memory.h"
#include "cpu/levels.h"
#include "cpu/thread_pool.h"

#ifdef OPGRAFT_WITH_CUDA
#include "cuda/kernels.h"
#endif

namespace nb = nanobind;
using namespace nb::literals;

namespace opgraft {
namespace {

using Address = uintptr_t;
using Stream = std::optional<Address>;  // none: the memory is on the host
using Layouts = std::array<std::pair<int32_t, Shape>, 4>;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

MaskTargetInputs to_inputs(const Layouts& layouts) {
  MaskTargetInputs inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = {static_cast<DataType>(layouts[i].first), layouts[i].second};
  }
  return inputs;
}

#ifndef OPGRAFT_WITH_CUDA
[[noreturn]] void refuse_cuda() {
  throw std::runtime_error(
      "this opgraft was built without its CUDA kernels; put nvcc on PATH and reinstall it, or move "
      "the tensors to the CPU");
}
#endif

Shape mask_target_shape(const MaskTargetOptions& options, const Layouts& layouts) {
  const MaskTargetInputs inputs = to_inputs(layouts);
  const Shape shape = mask_target_output_shape(options, inputs);
  for (size_t i = 0; i < inputs.size(); ++i) check_mask_target_type(i, inputs[i].type);
  return shape;
}

void mask_target(const MaskTargetOptions& options, const Layouts& layouts,
                 const std::array<Address, 6>& addresses, bool check, int threads, Stream stream) {
  const void* const data[] = {pointer(addresses[0]), pointer(addresses[1]), pointer(addresses[2]),
                              pointer(addresses[3])};
  MaskTargetCall call = make_mask_target_call(options, to_inputs(layouts), data);
  call.targets = static_cast<float*>(pointer(addresses[4]));
  call.weights = static_cast<float*>(pointer(addresses[5]));
  if (!stream) {
    if (check) check_mask_target_values(call);
    return cpu::mask_target(call, cpu::PoolExecutor(threads));
  }
#ifdef OPGRAFT_WITH_CUDA
  cuda::check_launch(cuda::mask_target(call, static_cast<cudaStream_t>(pointer(*stream))));
#else
  refuse_cuda();
#endif
}

void select(const ThresholdedReluCall& call, int threads, Stream stream) {
  if (!stream) return cpu::thresholded_relu(call, cpu::PoolExecutor(threads));
#ifdef OPGRAFT_WITH_CUDA
  cuda::check_launch(cuda::thresholded_relu(call, static_cast<cudaStream_t>(pointer(*stream))));
#else
  refuse_cuda();
#endif
}

void thresholded_relu(int32_t type, int64_t count, Address x, Address y, double threshold,
                      double value, int threads, Stream stream) {
  const TensorInfo info{static_cast<DataType>(type), {count}};
  select(make_thresholded_relu_call({threshold, value}, info, pointer(x), pointer(y)), threads,
         stream);
}

void thresholded_relu_grad(int32_t type, int64_t count, Address x, Address dy, Address dx,
                           double threshold, int threads, Stream stream) {
  const TensorInfo info{static_cast<DataType>(type), {count}};
  select(make_thresholded_relu_grad_call(threshold, info, pointer(x), pointer(dy), pointer(dx)),
         threads, stream);
}

double round_to_type(double value, int32_t type) {
  check_thresholded_relu_type(static_cast<DataType>(type));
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

template <typename Options>
void bind_options(nb::module_& module, const char* name) {
  nb::class_<Options>(module, name)
      .def(nb::new_(&Options::from_attributes))
      .def("attributes", &Options::to_attributes);
}

}  // namespace
}  // namespace opgraft

NB_MODULE(_native, module) {
  using namespace opgraft;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  // Python caches options for the life of the process, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);

  bind_options<MaskTargetOptions>(module, "MaskTargetOptions");
  bind_options<ThresholdedReluOptions>(module, "ThresholdedReluOptions");
  module.def("mask_target_shape", mask_target_shape);
  module.def("check_outputs_fit_in_memory", check_outputs_fit_in_memory);
  bind_memory(module);
  module.def("mask_target", mask_target, "options"_a, "layouts"_a, "addresses"_a, "check"_a,
             "threads"_a, "stream"_a.none(), without_gil);
  module.def("thresholded_relu", thresholded_relu, "type"_a, "count"_a, "x"_a, "y"_a, "threshold"_a,
             "value"_a, "threads"_a, "stream"_a.none(), without_gil);
  module.def("thresholded_relu_grad", thresholded_relu_grad, "type"_a, "count"_a, "x"_a, "dy"_a,
             "dx"_a, "threshold"_a, "threads"_a, "stream"_a.none(), without_gil);
  module.def("round_to_type", round_to_type);
  module.def("cpu_level", [] { return cpu::active_level().name; });
  module.def("cpu_levels", cpu::supported_levels);
  module.attr("CUDA_VERSION") = OPGRAFT_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = OPGRAFT_CUDA_ARCHITECTURES;
  module.attr("ORT_HEADERS_VERSION") = OPGRAFT_ORT_HEADERS_VERSION;
  module.attr("TENSORRT_HEADERS_VERSION") = OPGRAFT_TENSORRT_HEADERS_VERSION;
}
