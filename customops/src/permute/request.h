// One call of JaggedPermute or KeyedJaggedIndexSelect. docs/jagged.md has the semantics.
#pragma once

#include <optional>

#include "common/call.h"

namespace onnxopt {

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

// An op that reorders learns the size of its outputs only as it runs.
class Caller : public virtual Resources {
 public:
  virtual Results allocate(int64_t samples, int64_t rows) = 0;

 protected:
  ~Caller() = default;
};

void reorder_on_cpu(const Request& request, Caller& caller);
// Waits for the device only if a total is missing. If it need not, bad data gives lengths of -1,
// zeros in the other outputs, and a line on the standard output.
void reorder_on_cuda(const Request& request, Caller& caller);

// Throws BadData for the first fault, if any, of a request whose integers are in host memory.
void check_data(const Request& request);

}  // namespace onnxopt
