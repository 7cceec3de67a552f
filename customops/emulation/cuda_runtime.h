// A stand-in for the CUDA runtime, under which our .cu files compile as C++ and run on the host.
//
// Each thread of a block is a host thread and __syncthreads is a barrier, so ThreadSanitizer sees
// a missing one. Blocks run one at a time, in turn forwards and backwards. Under AddressSanitizer,
// memory from cudaMalloc is unreadable outside launches and transfers. A race between two blocks
// goes unseen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>

#define ONNXOPT_EMULATED
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned size = 1) : x(size) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern thread_local constinit dim3 threadIdx, blockIdx, gridDim;
int __syncthreads_count(int predicate);
inline void __syncthreads() { __syncthreads_count(0); }
inline int atomicOr(int* address, int bits) {
  return __atomic_fetch_or(address, bits, __ATOMIC_RELAXED);
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidValue,
  cudaErrorInvalidResourceHandle,
  cudaErrorStreamCaptureUnsupported
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = double*;
using cudaGraph_t = struct EmulatedGraph*;
using cudaGraphExec_t = cudaGraph_t;

struct cudaDeviceProp {
  const char* name;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMalloc(void** address, size_t bytes);
cudaError_t cudaFree(void* address);
// Once there is a stream, work on any other is an error.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
// What is bound for the host arrives only when the stream is synchronized.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
// During a capture, work is only recorded. A wait is an error, and so is a transfer to or from the
// host, which a replay would repeat when the host's buffer is gone.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* replay, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay);
cudaError_t cudaEventCreate(cudaEvent_t* event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

namespace emulation {
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
// How often this thread has waited for a stream.
int64_t synchronizations();
// How many kernels this thread has launched.
int64_t launches();
}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA before 12.1 takes 4 KiB of arguments");
  return emulation::run_grid(*config, [=] { kernel(arguments...); });
}
