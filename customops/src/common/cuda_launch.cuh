// Checked calls of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#define ONNXOPT_CUDA(call) ::onnxopt::check_cuda(call, #call)

namespace onnxopt {

constexpr int kThreads = 256;     // in every block
constexpr int kVectorBytes = 16;  // in the widest load or store

inline void check_cuda(cudaError_t status, const char* call) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
  }
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  ONNXOPT_CUDA(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline int multiprocessors() {
  int device = 0, count = 0;
  ONNXOPT_CUDA(cudaGetDevice(&device));
  ONNXOPT_CUDA(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

}  // namespace onnxopt
