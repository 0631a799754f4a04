#include "core/node.h"

#include "core/error.h"
#include "core/memory.h"

namespace opgraft {
namespace {

// Smaller outputs are not worth the file reads.
constexpr uint64_t kCheckMemoryFromBytes = 256 << 20;

void check_sizes(const InputRule& rule, const TensorInfo& input) {
  const auto count = static_cast<int64_t>(rule.sizes);
  if (input.shape.size() != 1 || (input.shape[0] >= 0 && input.shape[0] != count)) {
    refuse(rule.name, " must have shape (", count, ",), got ", describe(input.shape));
  }
  for (size_t i = 0; input.data && i < rule.sizes; ++i) {
    const int64_t size = input.as<const int64_t>()[i];
    if (size < 0) refuse(rule.name, " must not be negative, got ", size);
  }
}

int64_t look_up(const Extent& extent, const Tensors& inputs) {
  if (extent.source == Extent::kConstant) return extent.number;
  const TensorInfo& input = inputs[extent.input];
  if (extent.source == Extent::kAxis) return input.shape[extent.number];
  return input.data ? input.as<const int64_t>()[extent.number] : -1;
}

}  // namespace

Node::Node(const Description& description, const Attributes& attributes)
    : description_(&description),
      options_(description.options, attributes),
      operator_(description.make(options_)) {}

void Node::check_input_type(size_t input, DataType type) const {
  const InputRule& rule = description_->inputs[input];
  check_type(rule.name, type, rule.types);
}

DataType Node::output_type(size_t output, const Tensors& inputs) const {
  const OutputRule& rule = description_->outputs[output];
  if (rule.type_option) return static_cast<DataType>(options_.integer(rule.type_option));
  return rule.like_input < 0 ? rule.type : inputs[rule.like_input].type;
}

std::vector<ShapeRule> Node::shape_rules(const Tensors& inputs) const {
  const std::vector<InputRule>& rules = description_->inputs;
  if (inputs.size() != rules.size()) {
    refuse("it takes ", rules.size(), " input(s), got ", inputs.size());
  }
  for (size_t i = 0; i < rules.size(); ++i) {
    if (rules[i].sizes) check_sizes(rules[i], inputs[i]);
    element_count(rules[i].name, inputs[i].shape);
  }
  return operator_->shapes(inputs);
}

Tensors Node::infer(const Tensors& inputs) const {
  // First, because the sizes among the inputs are read as int64.
  for (size_t i = 0; i < inputs.size() && i < description_->inputs.size(); ++i) {
    check_input_type(i, inputs[i].type);
  }
  const std::vector<ShapeRule> rules = shape_rules(inputs);
  Tensors outputs(rules.size());
  for (size_t i = 0; i < rules.size(); ++i) {
    outputs[i].type = output_type(i, inputs);
    outputs[i].shape.reserve(rules[i].size());
    for (const Extent& extent : rules[i]) outputs[i].shape.push_back(look_up(extent, inputs));
    element_count(description_->outputs[i].name, outputs[i].shape);
  }
  return outputs;
}

Call Node::plan(Tensors inputs) const {
  Tensors outputs = infer(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const int64_t extent : inputs[i].shape) {
      if (extent >= 0) continue;
      refuse(description_->inputs[i].name, " must have a known shape to run, got ",
             describe(inputs[i].shape));
    }
  }
  return {std::move(inputs), std::move(outputs)};
}

void Node::check_fits_in_memory(const Tensors& outputs) const {
  if (!description_->memory_remedy) return;
  uint64_t needed = 0;
  for (const TensorInfo& output : outputs) {
    needed += element_bytes(output.type) * element_count("an output", output.shape);
  }
  if (needed < kCheckMemoryFromBytes) return;
  if (const uint64_t usable = usable_bytes(); needed > usable) {
    refuse("the outputs, of shape ", describe(outputs[0].shape), ", need ", needed >> 20,
           " MiB of memory, and ", usable >> 20, " MiB is available; ",
           description_->memory_remedy);
  }
}

}  // namespace opgraft
