// Offers any operator to ONNX Runtime, on one provider.
#pragma once

#include "core/operator.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

struct Kernel : OrtCustomOp {
  Kernel(const Description& operator_description, bool runs_on_host);

  const Description* description;
  bool on_host;
};

}  // namespace opgraft::ort
