// Where a plugin's kernels run. emulated_card.cpp and real_card.cpp each define this.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

#include "buffer.h"

// Gets the addresses of the inputs, the outputs and the workspace.
using Enqueue = std::function<void(void* const* data, cudaStream_t stream)>;

// Fills the outputs and returns the number of launches. Fails if `enqueue` does anything but launch
// on its stream, which is what CUDA graph capture needs.
size_t run_on_card(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                   const Buffer& workspace, const Enqueue& enqueue);
