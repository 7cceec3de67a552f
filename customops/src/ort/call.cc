#include "ort/call.h"

#include <memory>
#include <string>

#include "common/sizes.h"

namespace onnxopt {

void check(const ort::Api& api, ort::Status status) {
  if (!status) return;
  const std::runtime_error error(api.GetErrorMessage(status));
  api.ReleaseStatus(status);
  throw error;
}

void expect(bool holds, const char* name, const Tensor& tensor, const char* wanted) {
  if (holds) return;
  std::string sizes;
  for (const int64_t size : tensor.shape)
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  throw BadData(std::string(name) + " must be " + wanted + ", but has shape [" + sizes + "]");
}

int64_t product(int64_t factor, const Shape& shape, size_t first_axis) {
  for (size_t axis = first_axis; axis < shape.size(); ++axis)
    factor = checked_product(factor, shape[axis]);
  return factor;
}

Integers as_integers(const Tensor& tensor) {
  return {tensor.data, product(1, tensor.shape, 0), tensor.dtype == ort::kInt64 ? 8 : 4};
}

Placement::Placement(const ort::Api& api, bool on_cuda, const OrtKernelInfo* info)
    : api(api), on_cuda(on_cuda), allocator(nullptr, api.ReleaseAllocator) {
  OrtAllocator* found = nullptr;
  check(api, api.KernelInfoGetAllocator(info, ort::kOnDevice, &found));
  allocator.reset(found);
}

// The allocator keeps to the order of the stream, so queued kernels may still use these.
OrtCall::~OrtCall() {
  for (void* buffer : buffers_) {
    if (const ort::Status status = api_.AllocatorFree(placement_.allocator.get(), buffer))
      api_.ReleaseStatus(status);
  }
}

size_t OrtCall::output_count() const {
  size_t count = 0;
  check(api_, api_.KernelContext_GetOutputCount(context_, &count));
  return count;
}

void* OrtCall::scratch(size_t bytes) {
  OrtAllocator* allocator = placement_.allocator.get();
  void*& buffer = buffers_.emplace_back();
  bytes = most(bytes, 1);  // since no bytes would give a null pointer
  // A scratch buffer belongs to a stream, and some releases assume that there is one.
  if (placement_.on_cuda) {
    const OrtMemoryInfo* memory = nullptr;
    check(api_, api_.AllocatorGetInfo(allocator, &memory));
    check(api_, api_.KernelContext_GetScratchBuffer(context_, memory, bytes, &buffer));
  } else {
    check(api_, api_.AllocatorAlloc(allocator, bytes, &buffer));
  }
  if (!buffer) throw std::bad_alloc();
  return buffer;
}

void OrtCall::parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) {
  check(api_, api_.KernelContext_ParallelFor(context_, task, tasks, 0, data));
}

void* OrtCall::stream() {
  void* stream = nullptr;
  check(api_, api_.KernelContext_GetGPUComputeStream(context_, &stream));
  return stream;
}

std::optional<Tensor> OrtCall::input(int position) const {
  size_t count = 0, rank = 0;
  check(api_, api_.KernelContext_GetInputCount(context_, &count));
  if (position < 0 || size_t(position) >= count) return std::nullopt;
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context_, position, &value));
  if (!value) return std::nullopt;
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api_.ReleaseTensorTypeAndShapeInfo)>
      owner(info, api_.ReleaseTensorTypeAndShapeInfo);
  Tensor tensor{};
  check(api_, api_.GetTensorElementType(info, &tensor.dtype));
  check(api_, api_.GetDimensionsCount(info, &rank));
  tensor.shape.resize(rank);
  check(api_, api_.GetDimensions(info, tensor.shape.data(), rank));
  tensor.data = data_of(const_cast<OrtValue*>(value));
  return tensor;
}

void* OrtCall::output(size_t position, const Shape& shape) {
  OrtValue* value = nullptr;
  if (position < output_count()) {
    check(api_,
          api_.KernelContext_GetOutput(context_, position, shape.data(), shape.size(), &value));
  }
  return value ? data_of(value) : nullptr;
}

void* OrtCall::data_of(OrtValue* value) const {
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

}  // namespace onnxopt
