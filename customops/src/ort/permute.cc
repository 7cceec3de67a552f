// Turns onnxruntime's tensors into a Request.
#include "ort/permute.h"

#include <string>

#include "permute/request.h"

namespace onnxopt {
namespace {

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

class Call final : public OrtCall, public Caller {
 public:
  Call(const Placement& placement, const Signature& op, OrtKernelContext* context)
      : OrtCall(placement, context),
        op_(op),
        indices_(input(kIndices).value()),
        lengths_(input(kLengths).value()),
        values_(input(kValues).value()),
        weights_(input(kWeights)),
        batch_sizes_(input(op.batch_sizes)) {}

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
    if (!weights_ && output_count() == kOutputCount)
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

 private:
  const Signature& op_;
  const Tensor indices_, lengths_, values_;
  const std::optional<Tensor> weights_, batch_sizes_;
};

}  // namespace

void compute_reorder(const Placement& placement, const Signature& op, OrtKernelContext* context) {
  Call call(placement, op, context);
#ifdef ONNXOPT_CUDA_TARGETS
  if (placement.on_cuda) return reorder_on_cuda(call.request(), call);
#endif
  reorder_on_cpu(call.request(), call);
}

}  // namespace onnxopt
