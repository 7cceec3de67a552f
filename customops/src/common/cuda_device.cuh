// What every op needs of the GPU: prefix sums, grid sizes and transfers. All work is queued on
// the caller's stream.
#pragma once

#include <cstring>
#include <vector>

#include "common/cuda_scan.cuh"

namespace onnxopt {

// As many bytes as the arguments of a kernel can hold.
struct Parcel {
  char bytes[4000];
};

static __global__ void deliver(const Parcel parcel, char* to, const int count) {
  for (int i = threadIdx.x; i < count; i += kThreads) to[i] = parcel.bytes[i];
}

class CudaDevice {
 public:
  explicit CudaDevice(Resources& caller)
      : caller_(caller),
        stream_(static_cast<cudaStream_t>(caller.stream())),
        multiprocessors_(multiprocessors()) {}

  // A table of count + 1 entries, from 0 on. It takes one launch for a short input, or else two.
  template <class Items>
  const int64_t* prefix_sums(const Items& items, int64_t count) {
    Scan scan = new_scan(caller_, count);
    scan.totals = new_table(caller_, scan.parts);
    launch(scan_parts<Items>, scan.parts, stream_, items, scan);
    if (scan.parts > 1) launch(store_sums, scan.parts, stream_, scan);
    return scan.table;
  }

 protected:
  cudaStream_t stream() const { return stream_; }
  Resources& resources() const { return caller_; }
  // As many blocks as the device can hold at once, or fewer if they cover `threads`.
  int64_t grid(int64_t threads) const {
    return least(divide_up(threads, kThreads), multiprocessors_ * 8);
  }

  // Whether the work is being recorded as a CUDA graph, in which case a call cannot wait.
  bool capturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    ONNXOPT_CUDA(cudaStreamIsCapturing(stream_, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  // Returns a copy in scratch. `from` must last until the call's wait.
  const void* upload(const void* from, size_t bytes) {
    char* to = static_cast<char*>(caller_.scratch(bytes));
    if (!capturing()) {
      ONNXOPT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_));
      return to;
    }
    // A graph would read `from` again in each replay, but it keeps the arguments of a kernel.
    for (size_t at = 0; at < bytes; at += sizeof(Parcel)) {
      const int count = int(least(bytes - at, sizeof(Parcel)));
      Parcel parcel{};
      std::memcpy(parcel.bytes, static_cast<const char*>(from) + at, count);
      launch(deliver, 1, stream_, parcel, to + at, count);
    }
    return to;
  }

  void download(void* to, const void* from, size_t bytes) {
    ONNXOPT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_));
    ONNXOPT_CUDA(cudaStreamSynchronize(stream_));
  }

  // Points `array` at a copy on the host, which the result owns.
  std::vector<int64_t> bring(Integers& array) {
    std::vector<int64_t> copy(array.count);
    if (array.count != 0) download(copy.data(), array.data, array.count * array.width);
    array.data = copy.data();
    return copy;
  }

  // What each block takes of `work`: whole rounds, and enough of them to bound the grid.
  int64_t share(int64_t work, int64_t round, int blocks_per_multiprocessor) const {
    const int64_t blocks = int64_t{multiprocessors_} * blocks_per_multiprocessor;
    return round * most(1, divide_up(work, blocks * round));
  }

 private:
  Resources& caller_;
  cudaStream_t stream_;
  int multiprocessors_;
};

}  // namespace onnxopt
