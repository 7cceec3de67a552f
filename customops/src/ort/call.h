// The tensors and the resources of one call from onnxruntime, for any op.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/call.h"
#include "ort/api.h"

namespace onnxopt {

using Shape = std::vector<int64_t>;

struct Tensor {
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

// Where a node runs. It is made once for each node, when onnxruntime creates the kernel.
struct Placement {
  Placement(const ort::Api& api, bool on_cuda, const OrtKernelInfo* info);

  const ort::Api& api;
  const bool on_cuda;
  // That of the node's device. An input may lie elsewhere, as in pinned host memory.
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator;
};

class OrtCall : public virtual Resources {
 public:
  OrtCall(const Placement& placement, OrtKernelContext* context)
      : api_(placement.api), placement_(placement), context_(context) {}
  OrtCall(const OrtCall&) = delete;
  ~OrtCall();

  std::optional<Tensor> input(int position) const;
  size_t output_count() const;
  // Null for an output that the node lacks.
  void* output(size_t position, const Shape& shape);

  void* scratch(size_t bytes) override;
  void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) override;
  void* stream() override;

 private:
  void* data_of(OrtValue* value) const;

  const ort::Api& api_;
  const Placement& placement_;
  OrtKernelContext* const context_;
  std::vector<void*> buffers_;
};

}  // namespace onnxopt
