// The attributes of EmbeddingBag and BatchedEmbeddingBag, and one call of each from onnxruntime.
#pragma once

#include "bag/bags.h"
#include "ort/call.h"

namespace onnxopt {

// The position of BatchedEmbeddingBag's first table among its inputs.
constexpr int kFirstTable = 3;

// BatchedEmbeddingBag's attributes: `bits` for each table, and the other lists for each feature.
struct BatchOptions {
  int64_t key_count = 0;
  std::vector<int64_t> keys, tables, modes, bits;
};

// All throw BadData, or any other exception if onnxruntime or CUDA fails.
BagOptions read_bag_options(const ort::Api& api, const OrtKernelInfo* info);
BatchOptions read_batch_options(const ort::Api& api, const OrtKernelInfo* info);
void compute_bags(const Placement& placement, BagOptions options, OrtKernelContext* context);
void compute_batch(const Placement& placement, const BatchOptions& options,
                   OrtKernelContext* context);

}  // namespace onnxopt
