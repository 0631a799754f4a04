// Runs once directly and once as a CUDA graph. The two must give the same bytes.
#include <algorithm>
#include <string>

#include "card.h"

#define CUDA(call) EXPECT((call) == cudaSuccess)

size_t run_on_card(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                   const Buffer& workspace, const Enqueue& enqueue) {
  cudaStream_t stream;
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::vector<void*> data;
  for (const auto* side : {&inputs, &outputs}) {
    for (const Buffer& buffer : *side) {
      CUDA(cudaMalloc(&data.emplace_back(), std::max<size_t>(buffer.bytes, 1)));
      CUDA(cudaMemcpyAsync(data.back(), buffer.data, buffer.bytes, cudaMemcpyDefault, stream));
    }
  }
  CUDA(cudaMalloc(&data.emplace_back(), std::max<size_t>(workspace.bytes, 1)));
  // Leaves the card's copy poisoned, so that the next run must write all of it again.
  const auto collect = [&] {
    std::string all;
    for (size_t i = 0; i < outputs.size(); ++i) {
      void* const result = data[inputs.size() + i];
      CUDA(cudaMemcpyAsync(outputs[i].data, result, outputs[i].bytes, cudaMemcpyDefault, stream));
      CUDA(cudaMemsetAsync(result, 0xff, outputs[i].bytes, stream));
      CUDA(cudaStreamSynchronize(stream));
      all.append(outputs[i].data, outputs[i].bytes);
    }
    return all;
  };
  enqueue(data.data(), stream);
  const std::string direct = collect();

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  size_t launches = 0;
  CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  enqueue(data.data(), stream);
  CUDA(cudaStreamEndCapture(stream, &graph));
  CUDA(cudaGraphGetNodes(graph, nullptr, &launches));
  CUDA(cudaGraphInstantiate(&replay, graph, 0));
  CUDA(cudaGraphLaunch(replay, stream));
  EXPECT(collect() == direct);

  CUDA(cudaGraphExecDestroy(replay));
  CUDA(cudaGraphDestroy(graph));
  for (void* memory : data) CUDA(cudaFree(memory));
  CUDA(cudaStreamDestroy(stream));
  return launches;
}
