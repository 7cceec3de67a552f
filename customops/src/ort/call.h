// The tensors and the resources of one call from onnxruntime, for any op.
#pragma once

#include <optional>
#include <vector>

#include "common/call.h"
#include "ort/api.h"

namespace onnxopt {

using Shape = std::vector<int64_t>;

struct Tensor {
  const OrtValue* value;
  const void* data;
  int dtype;
  Shape shape;
};

// Throws a std::runtime_error with the message of a status that is not null.
void check(const ort::Api& api, ort::Status status);

// Unless it holds, throws BadData that gives the tensor's shape.
void expect(bool holds, const char* name, const Tensor& tensor, const char* wanted);

int64_t product(int64_t factor, const Shape& shape, size_t first_axis);
Integers as_integers(const Tensor& tensor);

class OrtCall : public virtual Resources {
 public:
  OrtCall(const ort::Api& api, bool on_cuda, OrtKernelContext* context)
      : api_(api), on_cuda_(on_cuda), context_(context) {}
  OrtCall(const OrtCall&) = delete;
  ~OrtCall();

  std::optional<Tensor> input(int position) const;
  size_t output_count() const;
  // Null for an output that the node lacks.
  void* output(size_t position, const Shape& shape);

  // On the device that holds the first input.
  void* scratch(size_t bytes) override;
  void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) override;
  void* stream() override;

 private:
  void* data_of(OrtValue* value) const;

  const ort::Api& api_;
  const bool on_cuda_;
  OrtKernelContext* const context_;
  const OrtMemoryInfo* memory_ = nullptr;
  OrtAllocator* allocator_ = nullptr;
  std::vector<void*> buffers_;
};

}  // namespace onnxopt
