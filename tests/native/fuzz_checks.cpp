// Options and shapes are either refused, or safe for the kernels whatever the tensors hold.
#include <cuda_runtime.h>

#include <vector>

#include "buffer.h"
#include "core/error.h"
#include "core/node.h"
#include "cpu/thread_pool.h"
#include "fuzz_input.h"
#include "operators/list.h"
#include "operators/mask_target/call.h"

using namespace opgraft;

namespace {

constexpr int64_t kLargestRun = 1 << 14;

Attributes make_attributes(FuzzInput& input) {
  Attributes attributes = {{"num_classes", Integers{input.integer(4)}},
                           {"mask_size", Integers{1 + input.integer(2) % 2, input.integer(20)}},
                           {"sample_ratio", Integers{input.integer(6)}},
                           {"first_class", Integers{input.integer(3)}},
                           {"aligned", Integers{input.integer(2)}},
                           {"clip", Integers{input.integer(2)}}};
  if (input.rarely()) {
    const char* name = input.pick<const char*>(
        {"mask_size", "binarize", "binarize_threshold", "plugin_version", "other"});
    attributes[name] =
        input.pick<Attribute>({Integers(input.below(4), input.integer(3)),
                               Reals(input.below(3), input.real()), std::string("1")});
  }
  return attributes;
}

void fill(FuzzInput& input, const std::vector<Buffer>& in) {
  for (size_t i = 0; i < in[0].bytes / 4; ++i) in[0].as<float>()[i] = input.real();
  // Ones, in any type, so that every crop must lie between 0 and 1.
  for (size_t i = 0; i < in[1].bytes / element_bytes(in[1].info.type); ++i) {
    visit_mask_type(in[1].info.type, [&](auto pixel) {
      if constexpr (std::is_same_v<decltype(pixel), Float16>) {
        in[1].as<Float16>()[i] = {0x3c00};
      } else {
        in[1].as<decltype(pixel)>()[i] = 1;
      }
    });
  }
  for (const Buffer* indices : {&in[2], &in[3]}) {
    const size_t width = element_bytes(indices->info.type);
    for (size_t at = 0; at < indices->bytes; at += width) {
      const int64_t value = input.integer(3);
      std::memcpy(indices->data + at, &value, width);
    }
  }
}

void exercise(FuzzInput& input) {
  using T = DataType;
  const Node node(find_operator("MaskTarget"), make_attributes(input));
  const int64_t b = 1 + input.integer(2) % 2, n = input.integer(3);
  const Tensors layouts = {
      {input.type({T::kFloat32}), input.shape({b, n, 4})},
      {input.type({T::kUInt8, T::kBool, T::kFloat16, T::kFloat32}),
       input.shape({b, input.integer(4), input.integer(40), input.integer(80)})},
      {input.type({T::kInt32, T::kInt64}), input.shape({b, n})},
      {input.type({T::kInt32, T::kInt64}), input.shape({b, n})}};
  Call call = node.plan(layouts);
  const TensorInfo output = call.outputs[0];
  if (element_count("", output.shape) > kLargestRun ||
      element_count("", layouts[1].shape) > kLargestRun)
    return;

  std::vector<Buffer> in;
  for (size_t i = 0; i < 4; ++i)
    call.inputs[i].data = in.emplace_back(layouts[i], input.below(4)).data;
  fill(input, in);
  const Buffer targets(output, input.below(4)), weights(output), other(output, input.below(4));
  call.outputs[0].data = targets.data;
  call.outputs[1].data = weights.data;
  node.kernels().run_on_cpu(call, cpu::PoolExecutor(1));
  // Emulation is slow, so it sees a share of the cases.
  const bool on_cuda =
      input.below(16) == 15 && output.shape[0] * output.shape[1] * output.shape[3] <= 8;
  call.outputs[0].data = other.data;
  if (on_cuda) node.kernels().run_on_cuda(call, nullptr);
  for (size_t i = 0; i < targets.bytes / 4; ++i) {
    const float value = targets.as<float>()[i], weight = weights.as<float>()[i];
    EXPECT(value >= 0 && value <= 1.0001f && (weight == 0 || weight == 1));
    if (on_cuda && !node.options().integer("binarize"))
      EXPECT(std::fabs(value - other.as<float>()[i]) < 1e-4f);
  }
  node.kernels().check_values(call);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzInput input(data, size);
  try {
    exercise(input);
  } catch (const InvalidArgument& error) {
    EXPECT(*error.what());
  }
  return 0;
}
