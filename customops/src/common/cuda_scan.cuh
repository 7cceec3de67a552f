// Saturating prefix sums on the GPU, in one launch.
//
// Each block scans one part of the items, as if it were the first. There are no more parts than a
// block has threads, so the kernel that needs the sums can join the parts as it begins. CUB would
// take two launches for each scan, and the emulated build could not run it.
#pragma once

#include "common/cuda_launch.cuh"
#include "common/sizes.h"

namespace onnxopt {

constexpr int kItemsPerThread = 4;
constexpr int64_t kItemsPerRound = kThreads * kItemsPerThread;

struct BlockSums {
  int64_t before, total;
};

// Over one value from each thread. Calls may follow each other without a barrier.
__device__ inline BlockSums sum_over_block(int64_t value) {
  constexpr int kSide = 16;
  static_assert(kSide * kSide == kThreads);
  __shared__ int64_t cells[kSide][kSide + 1];  // padded against bank conflicts
  __shared__ int64_t lines[kSide];
  const int line = threadIdx.x / kSide, column = threadIdx.x % kSide;
  cells[line][column] = value;
  __syncthreads();
  if (line == 0) {
    int64_t sum = 0;
    for (int i = 0; i < kSide; ++i) {
      const int64_t cell = cells[column][i];
      cells[column][i] = sum;
      sum = add(sum, cell);
    }
    lines[column] = sum;
  }
  __syncthreads();
  BlockSums sums{cells[line][column], 0};
  for (int i = 0; i < kSide; ++i) {
    if (i == line) sums.before = add(sums.before, sums.total);
    sums.total = add(sums.total, lines[i]);
  }
  return sums;
}

struct Scan {
  int64_t* table;   // count + 1 entries, which start from 0 in each part
  int64_t* totals;  // of the parts
  int64_t count;    // of items
  int shift;        // a part has 1 << shift entries
  int parts;        // 0 for a scan that is not needed
};

// Leaves it to the caller to find room for `totals`.
inline Scan new_scan(Resources& caller, int64_t count) {
  int shift = 0;
  while ((int64_t{1} << shift) < kItemsPerRound || (count >> shift) >= kThreads) ++shift;
  return {new_table(caller, count), nullptr, count, shift, int(count >> shift) + 1};
}

// Unless `sound`, no item is read and the total is kBad.
template <class Items>
__device__ void scan_part(const Items& items, const Scan& scan, int64_t part, bool sound = true) {
  const int64_t from = part << scan.shift, to = least((part + 1) << scan.shift, scan.count + 1);
  int64_t base = sound ? 0 : kBad;
  for (int64_t round = from; sound && round < to; round += kItemsPerRound) {
    const int64_t first = round + threadIdx.x * kItemsPerThread;
    int64_t before[kItemsPerThread], sum = 0;
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      before[i] = sum;
      if (first + i < scan.count) sum = add(sum, items(first + i));
    }
    const BlockSums sums = sum_over_block(sum);
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      if (first + i < to) scan.table[first + i] = add(add(base, sums.before), before[i]);
    }
    base = add(base, sums.total);
  }
  if (threadIdx.x == 0) scan.totals[part] = base;
}

// The prefix sums of a whole scan, as one block sees them.
struct Sums {
  const int64_t *table, *bases;
  int shift;
  int64_t total;

  ONNXOPT_SHARED int64_t operator[](int64_t i) const {
    const int64_t part = i >> shift;
    return part == 0 ? table[i] : add(bases[part], table[i]);
  }
};

// All threads of a block call it. `bases` is shared memory for kThreads numbers.
__device__ inline Sums join_parts(const Scan& scan, int64_t* bases) {
  if (scan.parts <= 1) return {scan.table, bases, scan.shift, scan.parts ? scan.totals[0] : 0};
  const BlockSums sums =
      sum_over_block(int(threadIdx.x) < scan.parts ? scan.totals[threadIdx.x] : 0);
  bases[threadIdx.x] = sums.before;
  __syncthreads();
  return {scan.table, bases, scan.shift, sums.total};
}

template <class Items>
__global__ void __launch_bounds__(kThreads) scan_parts(const Items items, const Scan scan) {
  scan_part(items, scan, blockIdx.x);
}

// Joins the parts in the table itself, for kernels that read it as a plain array.
static __global__ void __launch_bounds__(kThreads) store_sums(const Scan scan) {
  __shared__ int64_t bases[kThreads];
  const Sums sums = join_parts(scan, bases);
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i <= scan.count; i += step)
    scan.table[i] = sums[i];
}

}  // namespace onnxopt
