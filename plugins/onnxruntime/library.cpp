// The library's entry point, which offers every operator.
#include <deque>

#include "onnxruntime/kernel.h"
#include "operators/list.h"

namespace opgraft::ort {
namespace {

// Sessions keep pointers into the kernels and the domain, so both live as long as the library.
OrtCustomOpDomain* domain() {
  static auto& kernels = *new std::deque<Kernel>;
  static OrtCustomOpDomain* const domain = [] {
    Ort::CustomOpDomain created(kDomain);
    for (const Description& description : operators()) {
      if (description.use == Description::kPythonOnly) continue;
      created.Add(&kernels.emplace_back(description, true));
#ifdef OPGRAFT_WITH_CUDA
      if (description.use == Description::kCpuOnly) continue;
      created.Add(&kernels.emplace_back(description, false));
#endif
    }
    return created.release();
  }();
  return domain;
}

}  // namespace
}  // namespace opgraft::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* ORT_API_CALL
RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace opgraft::ort;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (!api) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL,
                                         "opgraft needs ONNX Runtime 1.20 or newer; upgrade it");
  }
  [[maybe_unused]] static const bool initialised = (Ort::InitApi(api), true);
  return as_status("library",
                   [&] { Ort::ThrowOnError(api->AddCustomOpDomain(options, domain())); });
}
