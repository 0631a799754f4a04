// Answers with the CPU kernels or the emulated CUDA kernels.
#include <cuda_runtime.h>

#include <algorithm>

#include "cpu/thread_pool.h"
#include "cuda/kernels.h"
#include "server.h"

using namespace opgraft;

namespace {

template <typename Call>
void run(const std::string& backend, const Call& call,
         void (*on_cpu)(const Call&, const cpu::Executor&),
         cudaError_t (*on_cuda)(const Call&, cudaStream_t)) {
  if (backend == "cpu") return on_cpu(call, cpu::PoolExecutor(0));
  emulation::settings = {};
  emulation::record = {};
  if (backend == "cuda-reversed") {
    emulation::settings.reversed = true;
    emulation::settings.max_blocks = 3;
  }
  EXPECT(on_cuda(call, nullptr) == cudaSuccess);
  EXPECT(emulation::record.launches.size() <= 2);
}

}  // namespace

void answer(const Request& request) {
  const auto& [op, backend, in_place, attributes, in, offset] = request;
  if (op == MaskTargetOptions::kOpType) {
    const void* const data[] = {in[0].data, in[1].data, in[2].data, in[3].data};
    MaskTargetCall call =
        make_mask_target_call(MaskTargetOptions::from_attributes(attributes),
                              {in[0].info, in[1].info, in[2].info, in[3].info}, data);
    const TensorInfo info{DataType::kFloat32, output_shape(call)};
    const Buffer targets(info, offset), weights(info, in_place ? offset : 3 * offset);
    call.targets = targets.as<float>();
    call.weights = weights.as<float>();
    run(backend, call, cpu::mask_target, cuda::mask_target);
    if (in_place) {  // MaskTarget has no such mode, so the flag checks the call without weights
      const Buffer alone(info, offset);
      call.targets = alone.as<float>();
      call.weights = nullptr;
      run(backend, call, cpu::mask_target, cuda::mask_target);
      EXPECT(std::equal(alone.data, alone.data + alone.bytes, targets.data));
    }
    send(targets);
    return send(weights);
  }
  // A second input is dy.
  const auto options = ThresholdedReluOptions::from_attributes(attributes);
  const Buffer fresh(in[0].info, offset), &out = in_place ? in.back() : fresh;
  run(backend,
      in.size() == 1 ? make_thresholded_relu_call(options, in[0].info, in[0].data, out.data)
                     : make_thresholded_relu_grad_call(options.threshold, in[0].info, in[0].data,
                                                       in[1].data, out.data),
      cpu::thresholded_relu, cuda::thresholded_relu);
  send(out);
}
