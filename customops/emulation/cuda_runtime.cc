#include "cuda_runtime.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

thread_local constinit dim3 threadIdx, blockIdx, gridDim;

struct EmulatedGraph {
  std::vector<std::function<void()>> steps;
};

namespace {

constexpr unsigned kBlockSize = 256;
constexpr int kMultiprocessors = 2;  // few, so that small inputs already give a block many rounds

// The threads of one block, which wait for the next launch when they are done.
class Block {
 public:
  Block() {
    pthread_barrier_init(&inner_, nullptr, kBlockSize);
    pthread_barrier_init(&outer_, nullptr, kBlockSize + 1);
    for (unsigned i = 0; i < kBlockSize; ++i) std::thread([this, i] { serve(i); }).detach();
  }

  void run(unsigned blocks, const std::function<void()>& thread) {
    blocks_ = blocks;
    thread_ = &thread;
    backwards_ = !backwards_;
    pthread_barrier_wait(&outer_);
    pthread_barrier_wait(&outer_);
  }

  // A thread may vote in the next round while another still reads this one, so three counters
  // take turns. They are relaxed, lest they order anything that the barrier does not.
  int vote(bool predicate, bool leaving) {
    static thread_local unsigned round = 0;
    constexpr int kLeaving = 1 << 16;
    votes_[round].fetch_add(predicate + leaving * kLeaving, std::memory_order_relaxed);
    pthread_barrier_wait(&inner_);
    const int votes = votes_[round].load(std::memory_order_relaxed);
    if (threadIdx.x == 0) votes_[(round + 2) % 3].store(0, std::memory_order_relaxed);
    round = (round + 1) % 3;
    if (votes / kLeaving % kBlockSize != 0) {
      std::fputs("only some threads of a block reached a __syncthreads\n", stderr);
      std::abort();
    }
    return votes % kLeaving;
  }

 private:
  [[noreturn]] void serve(unsigned index) {
    threadIdx.x = index;
    for (;;) {
      pthread_barrier_wait(&outer_);
      gridDim.x = blocks_;
      for (unsigned i = 0; i < blocks_; ++i) {
        blockIdx.x = backwards_ ? blocks_ - 1 - i : i;
        (*thread_)();
        vote(false, true);
      }
      pthread_barrier_wait(&outer_);
    }
  }

  pthread_barrier_t inner_, outer_;
  std::atomic<int> votes_[3] = {};
  const std::function<void()>* thread_ = nullptr;
  unsigned blocks_ = 0;
  bool backwards_ = false;
};

Block& block() {
  static Block* const instance = new Block;  // its threads never end
  return *instance;
}

std::mutex device;
std::map<void*, size_t> allocations;
cudaStream_t the_stream = nullptr;
thread_local std::vector<std::pair<void*, std::string>> downloads;
thread_local int64_t waits = 0, kernels = 0;
thread_local cudaGraph_t capture = nullptr;

// While one of these lives, the device is at work and its memory can be reached.
struct DeviceAtWork {
  std::lock_guard<std::mutex> lock{device};
  DeviceAtWork() {
    for (const auto& [address, bytes] : allocations) ASAN_UNPOISON_MEMORY_REGION(address, bytes);
  }
  ~DeviceAtWork() {
    for (const auto& [address, bytes] : allocations) ASAN_POISON_MEMORY_REGION(address, bytes);
  }
};

// Does the work at once, unless it is captured.
cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work) {
  if (stream != the_stream) return cudaErrorInvalidResourceHandle;
  if (capture) {
    capture->steps.push_back(work);
  } else {
    const DeviceAtWork at_work;
    work();
  }
  return cudaSuccess;
}

}  // namespace

int __syncthreads_count(int predicate) { return block().vote(predicate != 0, false); }

cudaError_t emulation::run_grid(const cudaLaunchConfig_t& config,
                                const std::function<void()>& thread) {
  if (config.gridDim.x == 0 || config.gridDim.x > INT32_MAX || config.blockDim.x != kBlockSize) {
    return cudaErrorInvalidConfiguration;
  }
  ++kernels;
  return enqueue(config.stream, [blocks = config.gridDim.x, thread] {
    block().run(blocks, thread);
    std::fflush(stdout);  // for a kernel's printf
  });
}

int64_t emulation::synchronizations() { return waits; }
int64_t emulation::launches() { return kernels; }

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {"no error", "bad grid", "bad value", "wrong stream",
                                    "not allowed in a capture"};
  return kTexts[error];
}

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  properties->name = "an emulated GPU, whose speed means nothing";
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = kMultiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const DeviceAtWork at_work;
  if (posix_memalign(address, 256, bytes) != 0) return cudaErrorInvalidValue;
  std::memset(*address, 0xA5, bytes);  // so that a read of what was never written goes astray
  allocations[*address] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const DeviceAtWork at_work;
  if (allocations.erase(address) == 0) return cudaErrorInvalidValue;
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = the_stream = reinterpret_cast<cudaStream_t>(&device);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (capture && kind != cudaMemcpyDeviceToDevice) return cudaErrorStreamCaptureUnsupported;
  return enqueue(stream, [=] {
    if (kind == cudaMemcpyDeviceToHost) {
      downloads.emplace_back(to, std::string(static_cast<const char*>(from), bytes));
    } else {
      std::memcpy(to, from, bytes);
    }
  });
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(to, byte, bytes); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream != the_stream) return cudaErrorInvalidResourceHandle;
  if (capture) return cudaErrorStreamCaptureUnsupported;
  for (const auto& [to, bytes] : downloads) std::memcpy(to, bytes.data(), bytes.size());
  downloads.clear();
  ++waits;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  capture = new EmulatedGraph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = std::exchange(capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* replay, cudaGraph_t graph,
                                          unsigned long long) {
  *replay = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream) {
  return enqueue(stream, [=] {
    for (const auto& step : replay->steps) step();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) { return cudaGraphDestroy(replay); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new double;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  *event = std::chrono::duration<double, std::milli>(now).count();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = float(*end - *start);
  return cudaSuccess;
}
