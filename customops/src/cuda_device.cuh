// The GPU's primitives for steps.h. All work is queued on the caller's stream.
#pragma once

#include <vector>

#include "cuda_copy.cuh"
#include "cuda_scan.cuh"
#include "steps.h"

namespace onnxopt {

// So that one transfer brings all the sums to the host.
static __global__ void gather_sums(const Conditions conditions, int64_t* sums) {
  if (threadIdx.x == 0) conditions.read(sums);
}

class Cuda {
 public:
  static constexpr bool kReadsAreFree = false;

  explicit Cuda(Resources& caller)
      : caller_(caller),
        stream_(static_cast<cudaStream_t>(caller.stream())),
        multiprocessors_(multiprocessors()) {}

  template <class Items>
  const int64_t* prefix_sums(const Items& items, int64_t count, const Conditions& conditions) {
    Scan scan{new_table(caller_, count), count, share(count, kItemsPerRound, 4), nullptr,
              conditions};
    const int64_t blocks = divide_up(count, scan.per_block);
    if (blocks <= 1) {
      launch(scan_blocks<Items>, 1, stream_, items, scan);
    } else {
      scan.block_totals = new_table(caller_, blocks);
      launch(total_blocks<Items>, blocks, stream_, items, scan);
      launch(scan_blocks<StoredItems>, blocks, stream_, StoredItems{scan.table}, scan);
    }
    return scan.table;
  }

  // Over every length, so that one long key takes no longer than many short ones.
  RowStarts row_starts(const Integers& lengths, int64_t /*groups*/, const SampleStarts& starts,
                       const Conditions& conditions, const int64_t** total) {
    const int64_t* table = prefix_sums(GivenSizes{lengths}, lengths.count, conditions);
    *total = table + lengths.count;
    return {table, starts};
  }

  template <class Segments>
  void copy(const Copy<Segments>& copy, const Conditions& conditions) {
    const uintptr_t cuts = reinterpret_cast<uintptr_t>(copy.input.data) |
                           reinterpret_cast<uintptr_t>(copy.output) | copy.input.width;
    const auto kernel = cuts % 8 == 0   ? copy_tiles<uint64_t, Segments>
                        : cuts % 4 == 0 ? copy_tiles<uint32_t, Segments>
                        : cuts % 2 == 0 ? copy_tiles<uint16_t, Segments>
                                        : copy_tiles<uint8_t, Segments>;
    const int64_t per_block = share(copy.work(), kBytesPerRound, 16);
    launch(kernel, divide_up(copy.work(), per_block), stream_, copy, per_block, conditions);
  }

  void read(const Conditions& conditions, int64_t* sums) {
    int64_t* gathered = new_table(caller_, Conditions::kCount);
    launch(gather_sums, 1, stream_, conditions, gathered);
    download(sums, gathered, Conditions::kCount * sizeof(int64_t));
  }

  void report(Request request) {
    const auto indices = bring(request.indices), lengths = bring(request.lengths);
    const auto batch_sizes =
        request.batch_sizes ? bring(*request.batch_sizes) : std::vector<int64_t>();
    report_fault(request);
  }

 protected:
  cudaStream_t stream() const { return stream_; }
  Resources& resources() const { return caller_; }
  // As many blocks as the device can hold at once, or fewer if they cover `threads`.
  int64_t grid(int64_t threads) const {
    return least(divide_up(threads, kThreads), multiprocessors_ * 8);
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

 private:
  // What each block takes of `work`: whole rounds, and enough of them to bound the grid.
  int64_t share(int64_t work, int64_t round, int blocks_per_multiprocessor) const {
    const int64_t blocks = int64_t{multiprocessors_} * blocks_per_multiprocessor;
    return round * most(1, divide_up(work, blocks * round));
  }

  Resources& caller_;
  cudaStream_t stream_;
  int multiprocessors_;
};

}  // namespace onnxopt
