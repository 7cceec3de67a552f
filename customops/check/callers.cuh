// Runs a Case without onnxruntime, in host memory or on the GPU.
#pragma once

#include <thread>

#include "cases.h"
#include "cuda_launch.cuh"

namespace onnxopt::check {

using Bytes = std::vector<char>;

struct Outcome {
  Bytes lengths, values, weights;
  int64_t samples = 0, rows = 0;
  std::string error;

  bool operator==(const Outcome& other) const {
    return lengths == other.lengths && values == other.values && weights == other.weights &&
           samples == other.samples && rows == other.rows && error == other.error;
  }
};

// Each buffer has exactly the size that was asked for, so that sanitizers see any overrun.
class Bench final : public Caller {
 public:
  // A null `stream` means the host.
  Bench(const Case& given, cudaStream_t stream) : case_(given), stream_(stream) {
    request_.within_keys = given.form == Form::kSelect;
    request_.keys = given.keys;
    request_.batch = given.batch;
    request_.indices = integers(given.indices, given.index_width);
    request_.lengths = integers(given.lengths, given.length_width);
    if (given.form == Form::kVariableBatch)
      request_.batch_sizes = integers(given.batch_sizes, given.index_width);
    request_.values = noise(given.value_width);
    request_.weights = noise(given.weight_width);
    request_.total = given.total;
    request_.total_samples = given.total_samples;
    inputs_ = used_;
  }

  Bench(const Bench&) = delete;

  ~Bench() {
    for (char* buffer : buffers_) stream_ ? void(cudaFree(buffer)) : delete[] buffer;
  }

  // A repeated run takes the first one's buffers, as it would from onnxruntime's arena.
  void run(void (*op)(const Request&, Caller&)) {
    used_ = inputs_;
    op(request_, *this);
  }

  Outcome outcome(void (*op)(const Request&, Caller&)) {
    try {
      run(op);
    } catch (const BadData& fault) {
      return {{}, {}, {}, 0, 0, fault.what()};
    }
    return {take(results_.lengths, samples_ * case_.length_width),
            take(results_.values, rows_ * case_.value_width),
            take(results_.weights, rows_ * case_.weight_width),
            samples_,
            rows_,
            ""};
  }

  Results allocate(int64_t samples, int64_t rows) override {
    samples_ = samples;
    rows_ = rows;
    return results_ = {scratch(samples * case_.length_width), place(rows, case_.value_width),
                       place(rows, case_.weight_width)};
  }

  void* scratch(size_t bytes) override {
    if (used_ == buffers_.size()) {
      void* buffer = stream_ ? nullptr : new char[bytes];
      if (stream_) ONNXOPT_CUDA(cudaMalloc(&buffer, std::max<size_t>(bytes, 1)));
      buffers_.push_back(static_cast<char*>(buffer));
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

 private:
  char* place(int64_t rows, int64_t width) {
    return static_cast<char*>(scratch((case_.misalignment + rows) * width)) +
           case_.misalignment * width;
  }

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

  Rows noise(int64_t width) {
    std::vector<uint64_t> words(case_.rows * width / 8 + 1);
    std::generate(words.begin(), words.end(), std::mt19937_64(width));
    char* data = place(case_.rows, width);
    transfer(data, words.data(), case_.rows * width, cudaMemcpyHostToDevice);
    return {data, case_.rows, width};
  }

  const Case case_;
  const cudaStream_t stream_;
  Request request_;
  Results results_{};
  int64_t samples_ = 0, rows_ = 0;
  std::vector<char*> buffers_;
  size_t inputs_ = 0, used_ = 0;
};

}  // namespace onnxopt::check
