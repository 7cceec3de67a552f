// What the checks of all ops share.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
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

// Only the emulation can count these.
inline void require_cost([[maybe_unused]] const std::string& who, const std::function<void()>& work,
                         [[maybe_unused]] int64_t most_launches, [[maybe_unused]] int64_t waits) {
#ifdef ONNXOPT_EMULATED
  const int64_t launches_before = emulation::launches(),
                waits_before = emulation::synchronizations();
  work();
  const int64_t launched = emulation::launches() - launches_before,
                waited = emulation::synchronizations() - waits_before;
  require(launched <= most_launches && waited == waits, who + " took " + std::to_string(launched) +
                                                            " launches and " +
                                                            std::to_string(waited) + " waits");
#else
  work();
#endif
}

// What the kernels of `work` print, which is kept from the standard output.
inline std::string printed_by(const std::function<void()>& work) {
  struct Diversion {
    FILE* const file = std::tmpfile();
    const int kept = dup(STDOUT_FILENO);
    ~Diversion() {
      std::fflush(stdout);
      dup2(kept, STDOUT_FILENO);
      close(kept);
      if (file) std::fclose(file);
    }
  } diversion;
  require(diversion.file, "no temporary file can be made");
  std::fflush(stdout);
  dup2(fileno(diversion.file), STDOUT_FILENO);
  work();
  ONNXOPT_CUDA(cudaStreamSynchronize(stream));
  std::fflush(stdout);
  char text[1024];
  const ssize_t size = pread(fileno(diversion.file), text, sizeof text, 0);
  return std::string(text, std::max<ssize_t>(size, 0));
}

// Records what `work` queues as a CUDA graph, as onnxruntime does with `enable_cuda_graph`.
class Recording {
 public:
  explicit Recording(const std::function<void()>& work) {
    ONNXOPT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    ONNXOPT_CUDA(cudaStreamEndCapture(stream, &graph));
    if (!error) ONNXOPT_CUDA(cudaGraphInstantiateWithFlags(&replay_, graph, 0));
    ONNXOPT_CUDA(cudaGraphDestroy(graph));
    if (error) std::rethrow_exception(error);
  }
  Recording(const Recording&) = delete;
  ~Recording() { cudaGraphExecDestroy(replay_); }

  void replay() const { ONNXOPT_CUDA(cudaGraphLaunch(replay_, stream)); }

 private:
  cudaGraphExec_t replay_ = nullptr;
};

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
