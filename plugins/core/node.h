// One use of an operator: the checks and rules that are the same for all of them.
#pragma once

#include "core/operator.h"

namespace opgraft {

class Node {
 public:
  Node(const Description& description, const Attributes& attributes);

  const Description& description() const { return *description_; }
  const Options& options() const { return options_; }
  const Operator& kernels() const { return *operator_; }

  void check_input_type(size_t input, DataType type) const;
  DataType output_type(size_t output, const Tensors& inputs) const;

  // Checks what is known of the inputs' shapes. It needs all of the inputs, but not their types.
  std::vector<ShapeRule> shape_rules(const Tensors& inputs) const;

  // Checks the types too. An output's extent is unknown where its source is.
  Tensors infer(const Tensors& inputs) const;

  // Checks everything. The caller then gives the outputs and the workspace their addresses.
  Call plan(Tensors inputs) const;

  // Refuses outputs past the machine's, the container's or the process's memory. Linux would grant
  // the allocation and kill the process later.
  void check_fits_in_memory(const Tensors& outputs) const;

 private:
  const Description* description_;
  Options options_;
  std::shared_ptr<const Operator> operator_;
};

}  // namespace opgraft
