// What an op needs of onnxruntime, in host memory or on the GPU.
#pragma once

#include <cstring>
#include <thread>

#include "common/call.h"
#include "common/cuda_launch.cuh"
#include "generator.h"

namespace onnxopt::check {

using Bytes = std::vector<char>;

// Each buffer has exactly the size that was asked for, so that sanitizers see any overrun.
class Memory : public virtual Resources {
 public:
  // A null `stream` means the host.
  explicit Memory(cudaStream_t stream) : stream_(stream) {}
  Memory(const Memory&) = delete;

  ~Memory() {
    for (char* buffer : buffers_) stream_ ? void(cudaFree(buffer)) : delete[] buffer;
  }

  void* scratch(size_t bytes) override {
    if (used_ == buffers_.size()) {
      void* buffer = stream_ ? nullptr : new char[bytes];
      if (stream_) ONNXOPT_CUDA(cudaMalloc(&buffer, std::max<size_t>(bytes, 1)));
      buffers_.push_back(static_cast<char*>(buffer));
      sizes_.push_back(bytes);
    }
    return buffers_[used_++];
  }

  void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) override {
    const auto every_other = [=](size_t first) {
      for (size_t i = first; i < tasks; i += 2) task(data, i);
    };
    std::thread helper(every_other, 1);
    every_other(0);
    helper.join();
  }

  void* stream() override { return stream_; }

  // Overwrites what the last run took on the GPU, so that the next cannot pass on its results.
  void scramble() {
    for (size_t i = inputs_; i < buffers_.size(); ++i)
      ONNXOPT_CUDA(cudaMemsetAsync(buffers_[i], 0xA5, sizes_[i], stream_));
  }

 protected:
  // A repeated run takes the first one's buffers, as it would from onnxruntime's arena.
  void keep_inputs() { inputs_ = used_; }
  void rewind() { used_ = inputs_; }

  void transfer(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    if (bytes && !stream_) std::memcpy(to, from, bytes);
    if (bytes && stream_) ONNXOPT_CUDA(cudaMemcpyAsync(to, from, bytes, kind, stream_));
    if (stream_) ONNXOPT_CUDA(cudaStreamSynchronize(stream_));
  }

  Bytes take(const void* from, int64_t count) {
    Bytes bytes(count);
    transfer(bytes.data(), from, count, cudaMemcpyDeviceToHost);
    return bytes;
  }

  Integers integers(const List& list, int width) {
    const std::vector<int32_t> narrow(list.begin(), list.end());
    void* data = scratch(list.size() * width);
    transfer(data, width == 8 ? static_cast<const void*>(list.data()) : narrow.data(),
             list.size() * width, cudaMemcpyHostToDevice);
    return {data, int64_t(list.size()), width};
  }

 private:
  const cudaStream_t stream_;
  std::vector<char*> buffers_;
  std::vector<size_t> sizes_;
  size_t inputs_ = 0, used_ = 0;
};

}  // namespace onnxopt::check
