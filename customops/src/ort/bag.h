// EmbeddingBag's attributes, and one call of it from onnxruntime.
#pragma once

#include "bag/bags.h"
#include "ort/call.h"

namespace onnxopt {

// Both throw BadData, or any other exception if onnxruntime or CUDA fails.
BagOptions read_bag_options(const ort::Api& api, const OrtKernelInfo* info);
void compute_bags(const Placement& placement, BagOptions options, OrtKernelContext* context);

}  // namespace onnxopt
