// EmbeddingBag's attributes, and one call of it from onnxruntime.
#pragma once

#include "bag/bags.h"
#include "ort/api.h"

namespace onnxopt {

// Both throw BadData, or any other exception if onnxruntime or CUDA fails.
BagOptions read_bag_options(const ort::Api& api, const OrtKernelInfo* info);
void compute_bags(const ort::Api& api, BagOptions options, bool on_cuda, OrtKernelContext* context);

}  // namespace onnxopt
