// What the checks of all ops share.
#pragma once

#include <algorithm>
#include <functional>

#include "common/cuda_launch.cuh"

namespace onnxopt::check {

#ifdef ONNXOPT_EMULATED
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

inline cudaStream_t stream;

inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

// Times the whole op, with its launches queued back to back: the best of several batches.
inline double seconds(const std::function<void()>& work) {
  constexpr int kBatches = kEmulated ? 1 : 7, kRuns = kEmulated ? 1 : 20;
  cudaEvent_t start, end;
  ONNXOPT_CUDA(cudaEventCreate(&start));
  ONNXOPT_CUDA(cudaEventCreate(&end));
  float best = 1e30f, milliseconds = 0;
  for (int batch = 0; batch < kBatches; ++batch) {
    ONNXOPT_CUDA(cudaEventRecord(start, stream));
    for (int run = 0; run < kRuns; ++run) work();
    ONNXOPT_CUDA(cudaEventRecord(end, stream));
    ONNXOPT_CUDA(cudaStreamSynchronize(stream));
    ONNXOPT_CUDA(cudaEventElapsedTime(&milliseconds, start, end));
    best = std::min(best, milliseconds);
  }
  ONNXOPT_CUDA(cudaEventDestroy(start));
  ONNXOPT_CUDA(cudaEventDestroy(end));
  return best / 1e3 / kRuns;
}

}  // namespace onnxopt::check
