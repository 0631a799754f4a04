#include <cuda_runtime.h>

#include "card.h"

size_t run_on_card(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                   const Buffer& workspace, const Enqueue& enqueue) {
  std::vector<void*> data;
  for (const auto* side : {&inputs, &outputs}) {
    for (const Buffer& buffer : *side) data.push_back(buffer.data);
  }
  data.push_back(workspace.data);
  const auto stream = reinterpret_cast<cudaStream_t>(0x5eed);
  emulation::record = {};
  enqueue(data.data(), stream);
  for (const cudaStream_t used : emulation::record.launches) EXPECT(used == stream);
  return emulation::record.launches.size();
}
