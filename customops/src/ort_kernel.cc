// Turns onnxruntime's tensors into a Request, and serves the call from onnxruntime's resources.
#include "ort_kernel.h"

#include <memory>
#include <string>
#include <vector>

#include "jagged.h"

namespace onnxopt {
namespace {

using Shape = std::vector<int64_t>;

struct Tensor {
  const OrtValue* value;
  const void* data;
  int dtype;
  Shape shape;
};

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void expect(bool holds, const char* name, const Tensor& tensor, const char* wanted) {
  if (!holds)
    throw BadData(std::string(name) + " must be " + wanted + ", but has shape " +
                  describe(tensor.shape));
}

int item_size(const char* name, int dtype) {
  switch (dtype) {
#define X(ours, value, theirs, bytes) \
  case value:                         \
    return bytes;
    ONNXOPT_ORT_DTYPES(X)
#undef X
  }
  throw BadData(std::string(name) +
                " must have a dtype of a fixed number of bytes, but has ONNX dtype " +
                std::to_string(dtype));
}

int64_t product(int64_t factor, const Shape& shape, size_t first_axis) {
  for (size_t axis = first_axis; axis < shape.size(); ++axis)
    factor = checked_product(factor, shape[axis]);
  return factor;
}

Integers as_integers(const Tensor& tensor) {
  return {tensor.data, product(1, tensor.shape, 0), tensor.dtype == ort::kInt64 ? 8 : 4};
}

Rows as_rows(const char* name, const Tensor& tensor) {
  expect(!tensor.shape.empty(), name, tensor, "at least 1-D");
  return {tensor.data, tensor.shape[0], product(item_size(name, tensor.dtype), tensor.shape, 1)};
}

std::optional<int64_t> as_total(const char* name, const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  expect(product(1, tensor->shape, 0) == 1, name, *tensor, "one number");
  const int64_t total = *static_cast<const int64_t*>(tensor->data);
  if (total < 0)
    throw BadData(std::string(name) + " is " + std::to_string(total) + ", which is negative");
  return total;
}

class Call final : public Caller {
 public:
  Call(const ort::Api& api, const Signature& op, bool on_cuda, OrtKernelContext* context)
      : api_(api),
        op_(op),
        on_cuda_(on_cuda),
        context_(context),
        indices_(input(kIndices).value()),
        lengths_(input(kLengths).value()),
        values_(input(kValues).value()),
        weights_(input(kWeights)),
        batch_sizes_(input(op.batch_sizes)) {}

  Call(const Call&) = delete;

  // The allocator keeps to the order of the stream, so queued kernels may still use these.
  ~Call() {
    for (void* buffer : buffers_) {
      if (const ort::Status status = api_.AllocatorFree(allocator_, buffer))
        api_.ReleaseStatus(status);
    }
    if (allocator_) api_.ReleaseAllocator(allocator_);
  }

  Request request() const {
    Request request;
    request.within_keys = op_.within_keys;
    expect(indices_.shape.size() == 1, request.indices_name(), indices_, "1-D");
    request.indices = as_integers(indices_);
    request.lengths = as_integers(lengths_);
    const size_t rank = lengths_.shape.size();
    if (batch_sizes_) {
      expect(rank == 1, "lengths", lengths_, "1-D where there are batch_sizes");
      expect(batch_sizes_->shape.size() == 1, "batch_sizes", *batch_sizes_, "1-D");
      request.batch_sizes = as_integers(*batch_sizes_);
      request.keys = request.batch_sizes->count;
    } else {
      expect(rank == 2 || (rank == 1 && !op_.within_keys), "lengths", lengths_,
             op_.within_keys ? "2-D, [keys, batch]" : "1-D or 2-D");
      request.keys = lengths_.shape[0];
      request.batch = rank == 2 ? lengths_.shape[1] : 1;
    }
    request.values = as_rows("values", values_);
    if (weights_) {
      request.weights = as_rows("weights", *weights_);
      expect(request.weights.count == request.values.count, "weights", *weights_,
             "as long as values");
    }
    size_t outputs = 0;
    check(api_, api_.KernelContext_GetOutputCount(context_, &outputs));
    if (!weights_ && outputs == kOutputCount)
      throw BadData("there is a weights output, but no such input");
    request.total = as_total("total", input(op_.total));
    request.total_samples = as_total("total_samples", input(op_.total_samples));
    if (request.total_samples && !batch_sizes_) throw BadData("total_samples needs batch_sizes");
    return request;
  }

  Results allocate(int64_t samples, int64_t rows) override {
    Shape lengths = lengths_.shape;
    lengths[op_.within_keys] = batch_sizes_ ? samples : indices_.shape[0];
    const auto moved = [&](Shape shape) { return shape[0] = rows, shape; };
    return {output(0, lengths), output(1, moved(values_.shape)),
            weights_ ? output(2, moved(weights_->shape)) : nullptr};
  }

  void* scratch(size_t bytes) override {
    if (!allocator_) {
      check(api_, api_.GetTensorMemoryInfo(values_.value, &memory_));
      check(api_, api_.KernelContext_GetAllocator(context_, memory_, &allocator_));
    }
    void*& buffer = buffers_.emplace_back();
    // A scratch buffer belongs to a stream, and some releases assume that there is one.
    check(api_, on_cuda_ ? api_.KernelContext_GetScratchBuffer(context_, memory_, bytes, &buffer)
                         : api_.AllocatorAlloc(allocator_, bytes, &buffer));
    if (!buffer) throw std::bad_alloc();
    return buffer;
  }

  void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) override {
    check(api_, api_.KernelContext_ParallelFor(context_, task, tasks, 0, data));
  }

  void* stream() override {
    void* stream = nullptr;
    check(api_, api_.KernelContext_GetGPUComputeStream(context_, &stream));
    return stream;
  }

 private:
  std::optional<Tensor> input(int position) const {
    size_t count = 0, rank = 0;
    Tensor tensor{};
    check(api_, api_.KernelContext_GetInputCount(context_, &count));
    if (position < 0 || size_t(position) >= count) return std::nullopt;
    check(api_, api_.KernelContext_GetInput(context_, position, &tensor.value));
    if (!tensor.value) return std::nullopt;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api_, api_.GetTensorTypeAndShape(tensor.value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api_.ReleaseTensorTypeAndShapeInfo)>
        owner(info, api_.ReleaseTensorTypeAndShapeInfo);
    check(api_, api_.GetTensorElementType(info, &tensor.dtype));
    check(api_, api_.GetDimensionsCount(info, &rank));
    tensor.shape.resize(rank);
    check(api_, api_.GetDimensions(info, tensor.shape.data(), rank));
    tensor.data = data_of(const_cast<OrtValue*>(tensor.value));
    return tensor;
  }

  // Null for an output that the node lacks.
  void* output(size_t position, const Shape& shape) {
    size_t count = 0;
    OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetOutputCount(context_, &count));
    if (position < count) {
      check(api_,
            api_.KernelContext_GetOutput(context_, position, shape.data(), shape.size(), &value));
    }
    return value ? data_of(value) : nullptr;
  }

  void* data_of(OrtValue* value) const {
    void* data = nullptr;
    check(api_, api_.GetTensorMutableData(value, &data));
    return data;
  }

  const ort::Api& api_;
  const Signature& op_;
  const bool on_cuda_;
  OrtKernelContext* const context_;
  const Tensor indices_, lengths_, values_;
  const std::optional<Tensor> weights_, batch_sizes_;
  const OrtMemoryInfo* memory_ = nullptr;
  OrtAllocator* allocator_ = nullptr;
  std::vector<void*> buffers_;
};

}  // namespace

void check(const ort::Api& api, ort::Status status) {
  if (!status) return;
  const std::runtime_error error(api.GetErrorMessage(status));
  api.ReleaseStatus(status);
  throw error;
}

void compute(const ort::Api& api, const Signature& op, bool on_cuda, OrtKernelContext* context) {
  Call call(api, op, on_cuda, context);
#ifdef ONNXOPT_CUDA_TARGETS
  if (on_cuda) return run_on_cuda(call.request(), call);
#endif
  run_on_cpu(call.request(), call);
}

}  // namespace onnxopt
