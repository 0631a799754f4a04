// What an operator states about itself. The adapters know nothing else of it.
#pragma once

#include <memory>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

struct CUstream_st;

namespace opgraft {

namespace cpu {
class Executor;
}
using Stream = CUstream_st*;

struct InputRule {
  const char* name;
  std::vector<DataType> types;
  // Not 0: the input is this many int64 sizes, read on the host. Such inputs come last, and the
  // kernels learn their values from the outputs' shapes.
  size_t sizes = 0;
  bool may_be_channels_last = false;  // the kernels then heed the tensor's `channels_last`
};

// TensorRT cannot carry bool, so the kernels get float16 in its place there.
struct OutputRule {
  const char* name;
  DataType type;
  int like_input = -1;                // not negative: it has that input's type instead
  const char* type_option = nullptr;  // not null: this integer option holds its type instead
};

// Where one extent of an output comes from. Each runtime looks it up in its own kind of shape.
struct Extent {
  enum Source { kConstant, kAxis, kSize };

  static Extent constant(int64_t value) { return {kConstant, 0, value}; }
  static Extent axis(size_t input, size_t axis) {
    return {kAxis, input, static_cast<int64_t>(axis)};
  }
  static Extent size(size_t input, size_t at) { return {kSize, input, static_cast<int64_t>(at)}; }

  Source source;
  size_t input;
  int64_t number;  // the constant (-1 if not known yet), the axis, or the place among the sizes
};

using ShapeRule = std::vector<Extent>;
using Tensors = std::vector<TensorInfo>;

// Tensors are dense, in C order unless they say otherwise, and aligned to their element.
struct Call {
  Tensors inputs;
  Tensors outputs;
  void* workspace = nullptr;    // aligned to 16 bytes
  bool outputs_zeroed = false;  // so the CPU kernels may leave zeros unwritten
};

// An operator with its options. It has no other state, so any threads may share it.
class Operator {
 public:
  virtual ~Operator() = default;

  // Refuses shapes that do not fit. An extent may be unknown yet, and so may the types.
  virtual std::vector<ShapeRule> shapes(const Tensors& inputs) const = 0;
  // It must do for every smaller shape too.
  virtual size_t workspace_bytes(const Call&) const { return 0; }
  // Refuses values that the kernels would pass over in silence. Reads host memory.
  virtual void check_values(const Call&) const {}

  virtual void run_on_cpu(const Call& call, const cpu::Executor& executor) const = 0;
  // Only launches on the stream: it neither allocates nor waits.
  virtual void run_on_cuda(const Call& call, Stream stream) const = 0;
};

struct Description {
  // kCpuOnly: a GPU has faster kernels of its own, so it gets the standard form.
  enum Use { kEverywhere, kPythonOnly, kCpuOnly };

  const char* op_type;
  std::vector<InputRule> inputs;
  std::vector<OutputRule> outputs;
  std::vector<OptionRule> options;
  std::unique_ptr<Operator> (*make)(const Options& options);
  // A node has a fixed number of inputs. A caller may leave out this many, and the last one
  // repeats.
  size_t repeatable_inputs = 0;
  // What to do if the outputs do not fit in memory. Null: they are no larger than the inputs.
  const char* memory_remedy = nullptr;
  Use use = kEverywhere;
};

template <typename T>
std::unique_ptr<Operator> make_operator(const Options& options) {
  return std::make_unique<T>(options);
}

}  // namespace opgraft
