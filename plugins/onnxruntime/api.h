// Conversions between ONNX Runtime's C API and the core's types.
#pragma once

// The API table comes from the runtime that loads this library, so no ORT library is linked.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <memory>

#include "core/attributes.h"
#include "core/error.h"
#include "core/tensor.h"
#include "cpu/executor.h"

namespace opgraft::ort {

// The oldest API that has everything used here, whichever headers the build found.
inline constexpr uint32_t kApiVersion = 20;
static_assert(ORT_API_VERSION >= kApiVersion, "the ONNX Runtime headers must be 1.20 or newer");

// No exception may cross the C interface.
template <typename Body>
OrtStatus* as_status(const char* subject, Body body) noexcept {
  const auto failure = [&](OrtErrorCode code, const std::exception& error) {
    char message[1024];
    snprintf(message, sizeof message, "opgraft %s: %s", subject, error.what());
    return Ort::GetApi().CreateStatus(code, message);
  };
  try {
    body();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return failure(ORT_INVALID_ARGUMENT, error);
  } catch (const std::exception& error) {
    return failure(ORT_FAIL, error);
  }
}

TensorInfo read_input(OrtKernelContext* context, size_t index);
Ort::UnownedValue allocate_output(OrtKernelContext* context, size_t index, const Shape& shape);

// ORT cannot list a node's attributes, so this asks for each name that the operator knows.
Attributes read_attributes(const OrtKernelInfo* info, const std::vector<OptionRule>& rules);

// A shape during graph loading. An extent of -1 is unknown, and may have a name.
struct SymbolicShape {
  DataType type;
  Shape extents;
  std::vector<const char*> names;
};

SymbolicShape read_input_shape(const OrtShapeInferContext* context, size_t index);
// ORT takes a type and a rank only with a shape. With `always`, unknown extents get names of their
// own.
void write_output_shape(const OrtShapeInferContext* context, size_t index, SymbolicShape shape,
                        bool always);
Attributes read_attributes(const OrtShapeInferContext* context,
                           const std::vector<OptionRule>& rules);

// Memory from the session's arena, on the outputs' device. The arena knows the kernel's stream, so
// it can take the memory back while the kernel is still queued.
class Scratch {
 public:
  Scratch(OrtKernelContext* context, size_t bytes, const OrtMemoryInfo* place, bool on_host);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* data() const { return data_; }

 private:
  struct Release {
    void operator()(OrtAllocator* allocator) const { Ort::GetApi().ReleaseAllocator(allocator); }
  };
  std::unique_ptr<OrtAllocator, Release> allocator_;
  void* data_ = nullptr;
};

// Runs tasks on the session's own threads.
class SessionExecutor final : public cpu::Executor {
 public:
  explicit SessionExecutor(OrtKernelContext* context) : context_(context) {}
  void run(size_t count, Task task, void* data) const override {
    Ort::ThrowOnError(Ort::GetApi().KernelContext_ParallelFor(context_, task, count, 0, data));
  }

 private:
  OrtKernelContext* context_;
};

}  // namespace opgraft::ort
