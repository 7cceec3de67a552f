// Runs a Case without onnxruntime, in host memory or on the GPU.
#pragma once

#include "cases.h"
#include "memory.cuh"

namespace onnxopt::check {

struct Outcome {
  Bytes lengths, values, weights;
  int64_t samples = 0, rows = 0;
  std::string error;

  bool operator==(const Outcome& other) const {
    return lengths == other.lengths && values == other.values && weights == other.weights &&
           samples == other.samples && rows == other.rows && error == other.error;
  }
};

class Bench final : public Memory, public Caller {
 public:
  Bench(const Case& given, cudaStream_t stream) : Memory(stream), case_(given) {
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
    keep_inputs();
  }

  void run(void (*op)(const Request&, Caller&)) {
    rewind();
    op(request_, *this);
  }

  Outcome outcome(void (*op)(const Request&, Caller&)) {
    try {
      run(op);
    } catch (const BadData& fault) {
      return {{}, {}, {}, 0, 0, fault.what()};
    }
    return results();
  }

  Outcome results() {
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

 private:
  char* place(int64_t rows, int64_t width) {
    return static_cast<char*>(scratch((case_.misalignment + rows) * width)) +
           case_.misalignment * width;
  }

  Rows noise(int64_t width) {
    std::vector<uint64_t> words(case_.rows * width / 8 + 1);
    std::generate(words.begin(), words.end(), std::mt19937_64(width));
    char* data = place(case_.rows, width);
    transfer(data, words.data(), case_.rows * width, cudaMemcpyHostToDevice);
    return {data, case_.rows, width};
  }

  const Case case_;
  Request request_;
  Results results_{};
  int64_t samples_ = 0, rows_ = 0;
};

}  // namespace onnxopt::check
