// One call of JaggedPermute or KeyedJaggedIndexSelect from onnxruntime.
#pragma once

#include "ort/call.h"

namespace onnxopt {

// The positions of an op's inputs after `weights`; -1 for one that it lacks.
struct Signature {
  const char* name;
  bool within_keys;
  int input_count, batch_sizes, total, total_samples;
};
enum Input { kIndices, kLengths, kValues, kWeights };
constexpr int kOutputCount = 3;  // one for each input from kLengths to kWeights

// Throws BadData, or any other exception if onnxruntime or CUDA fails.
void compute_reorder(const Placement& placement, const Signature& op, OrtKernelContext* context);

}  // namespace onnxopt
