// The GPU's primitives for permute/steps.h.
#pragma once

#include <vector>

#include "common/cuda_device.cuh"
#include "permute/cuda_copy.cuh"
#include "permute/steps.h"

namespace onnxopt {

// So that one transfer brings all the sums to the host.
static __global__ void gather_sums(const Conditions conditions, int64_t* sums) {
  if (threadIdx.x == 0) conditions.read(sums);
}

class Cuda : public CudaDevice {
 public:
  static constexpr bool kReadsAreFree = false;

  using CudaDevice::CudaDevice;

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
    launch(kernel, divide_up(copy.work(), per_block), stream(), copy, per_block, conditions);
  }

  void read(const Conditions& conditions, int64_t* sums) {
    int64_t* gathered = new_table(resources(), Conditions::kCount);
    launch(gather_sums, 1, stream(), conditions, gathered);
    download(sums, gathered, Conditions::kCount * sizeof(int64_t));
  }

  void report(Request request) {
    const auto indices = bring(request.indices), lengths = bring(request.lengths);
    const auto batch_sizes =
        request.batch_sizes ? bring(*request.batch_sizes) : std::vector<int64_t>();
    report_fault(request);
  }
};

}  // namespace onnxopt
