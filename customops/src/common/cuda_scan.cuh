// Saturating prefix sums on the GPU: one launch for a short input, two for any other.
//
// CUB would take two launches even for a few keys, and the emulated build could not run it.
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
  int64_t* table;
  int64_t count;
  int64_t per_block;
  int64_t* block_totals;
  Conditions conditions;
};

struct StoredItems {
  const int64_t* table;

  __device__ int64_t operator()(int64_t i) const { return table[i]; }
};

// Stores the items in the table, since computing one may cost a read at a random address.
template <class Items>
__global__ void __launch_bounds__(kThreads) total_blocks(const Items items, const Scan scan) {
  const bool sound = scan.conditions.hold();
  const int64_t from = blockIdx.x * scan.per_block, to = least(from + scan.per_block, scan.count);
  int64_t sum = 0;
  for (int64_t i = from + threadIdx.x; i < to; i += kThreads) {
    const int64_t item = sound ? items(i) : kBad;
    scan.table[i] = item;
    sum = add(sum, item);
  }
  const int64_t total = sum_over_block(sum).total;
  if (threadIdx.x == 0) scan.block_totals[blockIdx.x] = total;
}

template <class Items>
__global__ void __launch_bounds__(kThreads) scan_blocks(const Items items, const Scan scan) {
  const bool sound = scan.conditions.hold();
  int64_t base = 0;
  if (blockIdx.x > 0) {
    for (unsigned b = threadIdx.x; b < blockIdx.x; b += kThreads)
      base = add(base, scan.block_totals[b]);
    base = sum_over_block(base).total;
  }
  const int64_t from = blockIdx.x * scan.per_block, to = least(from + scan.per_block, scan.count);
  for (int64_t round = from; round < to; round += kItemsPerRound) {
    const int64_t first = round + threadIdx.x * kItemsPerThread;
    int64_t before[kItemsPerThread], sum = 0;
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      before[i] = sum;
      if (first + i < to) sum = add(sum, sound ? items(first + i) : kBad);
    }
    const BlockSums sums = sum_over_block(sum);
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      if (first + i < to) scan.table[first + i] = add(add(base, sums.before), before[i]);
    }
    base = add(base, sums.total);
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) scan.table[scan.count] = base;
}

}  // namespace onnxopt
