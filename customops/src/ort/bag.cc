#include "ort/bag.h"

#include <cstring>
#include <string>

#include "bag/cpu.h"

namespace onnxopt {
namespace {

// Whether an attribute was read. onnxruntime has one error code for an attribute that is absent
// and one of another type, so only its message tells them apart.
bool found(const ort::Api& api, ort::Status status, const char* if_mistyped) {
  if (!status) return true;
  const bool mistyped = std::strstr(api.GetErrorMessage(status), "match") != nullptr;
  api.ReleaseStatus(status);
  if (mistyped) throw BadData(if_mistyped);
  return false;
}

Mode read_mode(const ort::Api& api, const OrtKernelInfo* info) {
  size_t size = 0;  // with the closing null
  if (!found(api, api.KernelInfoGetAttribute_string(info, "mode", nullptr, &size),
             "mode must be a string")) {
    return Mode::kSum;
  }
  std::string mode(size, '\0');
  check(api, api.KernelInfoGetAttribute_string(info, "mode", mode.data(), &size));
  mode.pop_back();
  if (mode == "sum") return Mode::kSum;
  if (mode == "mean") return Mode::kMean;
  if (mode == "max") return Mode::kMax;
  throw BadData("mode is '" + mode + "', but must be 'sum', 'mean' or 'max'");
}

bool read_strict(const ort::Api& api, const OrtKernelInfo* info) {
  int64_t strict = 1;
  if (!found(api, api.KernelInfoGetAttribute_int64(info, "strict", &strict),
             "strict must be an int")) {
    return true;
  }
  if (strict == 0 || strict == 1) return strict;
  throw BadData("strict is " + std::to_string(strict) + ", but must be 0 or 1");
}

}  // namespace

BagOptions read_bag_options(const ort::Api& api, const OrtKernelInfo* info) {
  return {read_mode(api, info), read_strict(api, info)};
}

void compute_bags(const Placement& placement, BagOptions options, OrtKernelContext* context) {
  OrtCall call(placement, context);
  const Tensor table = call.input(0).value(), indices = call.input(1).value(),
               offsets = call.input(2).value();
  const std::optional<Tensor> weights = call.input(3);
  expect(table.shape.size() == 2, "table", table, "2-D");
  expect(indices.shape.size() == 1, "indices", indices, "1-D");
  expect(offsets.shape.size() == 1 && offsets.shape[0] > 0, "offsets", offsets,
         "1-D and not empty");
  if (weights) {
    if (options.mode != Mode::kSum) throw BadData("weights need mode 'sum'");
    expect(weights->shape == indices.shape, "weights", *weights, "1-D and as long as indices");
  }
  Bags bags{options};
  bags.table = table.data;
  bags.rows = table.shape[0];
  bags.width = table.shape[1];
  bags.half = table.dtype == ort::kFloat16;
  bags.indices = as_integers(indices);
  bags.offsets = as_integers(offsets);
  bags.weights = weights ? weights->data : nullptr;
  checked_product(checked_product(bags.count(), bags.width), bags.item_size());
  bags.output = call.output(0, {bags.count(), bags.width});
#ifdef ONNXOPT_CUDA_TARGETS
  if (placement.on_cuda) return pool_on_cuda(bags, call);
#endif
  pool_on_cpu(bags, call, best_cpu_variant());
}

}  // namespace onnxopt
