// Moving tensors for the runners: DLPack in both directions, and large copies on the host.
#pragma once

#include <nanobind/nanobind.h>

namespace opgraft {

void bind_memory(nanobind::module_& module);

}  // namespace opgraft
