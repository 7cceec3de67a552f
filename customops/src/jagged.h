// What the jagged ops compute, free of onnxruntime's types. docs/jagged.md has the semantics.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

#ifdef __CUDACC__
#define ONNXOPT_SHARED __host__ __device__ __forceinline__
#else
#define ONNXOPT_SHARED inline
#endif

namespace onnxopt {

// The inputs break the op's contract.
struct BadData : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An int32 or int64 array, in the memory of the device that runs the op.
struct Integers {
  const void* data = nullptr;
  int64_t count = 0;
  int width = 8;  // in bytes

  ONNXOPT_SHARED int64_t operator[](int64_t i) const {
    return width == 8 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// A tensor that is moved along its first axis.
struct Rows {
  const void* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;  // of a row, in bytes
};

struct Request {
  bool within_keys = false;  // whether `indices` name samples of every key, instead of keys
  Integers indices, lengths;
  int64_t keys = 0;
  int64_t batch = 0;  // samples per key, unless there are `batch_sizes`
  std::optional<Integers> batch_sizes;
  Rows values, weights;  // absent weights have a width of 0
  std::optional<int64_t> total, total_samples;

  const char* indices_name() const { return within_keys ? "indices" : "permute"; }
};

struct Results {
  void *lengths, *values, *weights;
};

// What one call of any op needs from whoever makes it.
class Resources {
 public:
  // Lasts until the work that the call has queued is done.
  virtual void* scratch(size_t bytes) = 0;
  virtual void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) = 0;
  virtual void* stream() = 0;

 protected:
  ~Resources() = default;
};

// An op that reorders learns the size of its outputs only as it runs.
class Caller : public virtual Resources {
 public:
  virtual Results allocate(int64_t samples, int64_t rows) = 0;

 protected:
  ~Caller() = default;
};

void run_on_cpu(const Request& request, Caller& caller);
// Waits for the device only if a total is missing. If it need not, bad data gives all zeros.
void run_on_cuda(const Request& request, Caller& caller);

// Throws BadData for the first fault in a request whose integers are in host memory.
void report_fault(const Request& request);

// Of two sizes. Throws BadData if it overflows.
int64_t checked_product(int64_t a, int64_t b);

}  // namespace onnxopt
