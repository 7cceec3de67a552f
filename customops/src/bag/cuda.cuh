// EmbeddingBag on the GPU.
//
// A thread pools one pack of columns, and its neighbours take the rest of the row, so loads are
// coalesced at any width and threads never talk to each other. A long bag is first pooled in
// pieces, which its own threads then join in order. No sum depends on the grid or on timing.
#pragma once

#include "bag/bags.h"
#include "bag/floats.h"
#include "common/cuda_device.cuh"

namespace onnxopt {

constexpr int kRowsInFlight = 4;  // loaded by each thread before it uses any
constexpr int64_t kShortestPiece = 128;

template <class Item, int kCount>
struct alignas(sizeof(Item) * kCount) Pack {
  Item items[kCount];
};

// The items of a prefix sum: the pieces of each bag, or 0 for one that stays whole. Pieces grow
// with the root of the bag's size, since joining them is as serial as pooling one.
struct PieceCounts {
  Bags bags;

  __device__ int64_t operator()(int64_t b) const {
    const int64_t size = bags.span(b).size();
    int64_t count = size / kShortestPiece;
    for (int64_t piece = kShortestPiece; count > piece; piece *= 2) count /= 2;
    return count > 1 ? count : 0;
  }
};

struct Pooling {
  Bags bags;
  const int64_t* first_pieces;  // of each bag; null if none can be long
  // Bags that do not overlap always fit. One whose pieces do not fit stays whole.
  int64_t capacity;
  float* pieces;  // [capacity, width]
  int* fault;
};

// One thread's columns while it takes in rows.
template <int kCount>
struct Pool {
  __device__ explicit Pool(Mode mode) : keeps_larger(mode == Mode::kMax) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) held.items[c] = keeps_larger ? -INFINITY : 0.0f;
  }

  template <class Item>
  __device__ void take(const Pack<Item, kCount>& pack, float weight) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float next = widen(pack.items[c]);
      held.items[c] =
          keeps_larger ? larger(held.items[c], next) : fmaf(weight, next, held.items[c]);
    }
  }

  template <class Item>
  __device__ void take_rows(const Pooling& job, Span span, int64_t column) {
    const Bags& bags = job.bags;
    const Item* table = static_cast<const Item*>(bags.table);
    const Item* weights = static_cast<const Item*>(bags.weights);
    for (int64_t i = span.begin; i < span.end; i += kRowsInFlight) {
      // Past the end the last row is read again, so that no branch comes between the loads.
      int64_t rows[kRowsInFlight];
      bool sound = true;
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        rows[r] = bags.row(least(i + r, span.end - 1));
        sound &= bags.has(rows[r]);
      }
      if (!sound) {
        atomicOr(job.fault, 1);
        return;
      }
      Pack<Item, kCount> packs[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r)
        packs[r] =
            *reinterpret_cast<const Pack<Item, kCount>*>(table + rows[r] * bags.width + column);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (i + r < span.end) take(packs[r], weights ? widen(weights[i + r]) : 1.0f);
      }
    }
  }

  const bool keeps_larger;
  Pack<float, kCount> held;
};

template <class Item, int kCount>
__global__ void __launch_bounds__(kThreads) pool_pieces(const Pooling job) {
  const Bags& bags = job.bags;
  const int64_t packs = bags.width / kCount, step = int64_t{gridDim.x} * kThreads;
  const int64_t count = least(job.first_pieces[bags.count()], job.capacity) * packs;
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < count; at += step) {
    const int64_t piece = at / packs;
    const int64_t b =
        first_past(bags.count(), [&](int64_t j) { return job.first_pieces[j + 1] > piece; });
    const int64_t first = job.first_pieces[b], last = job.first_pieces[b + 1];
    if (last > job.capacity) return;
    const Span bag = bags.span(b);
    const int64_t size = divide_up(bag.size(), last - first),
                  begin = bag.begin + (piece - first) * size;
    Pool<kCount> pool(bags.mode);
    pool.template take_rows<Item>(job, {begin, least(begin + size, bag.end)}, at % packs * kCount);
    reinterpret_cast<Pack<float, kCount>*>(job.pieces)[at] = pool.held;
  }
}

template <class Item, int kCount>
__global__ void __launch_bounds__(kThreads) pool_bags(const Pooling job) {
  const Bags& bags = job.bags;
  const int64_t packs = bags.width / kCount, step = int64_t{gridDim.x} * kThreads;
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < bags.count() * packs;
       at += step) {
    const int64_t b = at / packs, pack = at % packs;
    if (!bags.allows_offsets(b)) {
      atomicOr(job.fault, 1);
      return;
    }
    const Span bag = bags.span(b);
    const Span pieces =
        job.first_pieces ? Span{job.first_pieces[b], job.first_pieces[b + 1]} : Span{0, 0};
    Pool<kCount> pool(bags.mode);
    if (pieces.size() > 0 && pieces.end <= job.capacity) {
      const auto* pooled = reinterpret_cast<const Pack<float, kCount>*>(job.pieces);
#pragma unroll 4
      for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
        const Pack<float, kCount> next = pooled[piece * packs + pack];
        pool.take(next, 1.0f);
      }
    } else {
      pool.template take_rows<Item>(job, bag, pack * kCount);
    }
    Pack<Item, kCount> result;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float held = pool.held.items[c];
      narrow(bag.size() == 0            ? 0.0f
             : bags.mode == Mode::kMean ? held / float(bag.size())
                                        : held,
             result.items[c]);
    }
    static_cast<Pack<Item, kCount>*>(bags.output)[at] = result;
  }
}

// Rows of no width leave nothing to pool, but the data is checked all the same.
static __global__ void check_bags(const Pooling job) {
  const Bags& bags = job.bags;
  for (int64_t b = blockIdx.x; b < bags.count(); b += gridDim.x) {
    const Span bag = bags.span(b);
    bool sound = bags.allows_offsets(b);
    for (int64_t i = bag.begin + threadIdx.x; sound && i < bag.end; i += kThreads)
      sound = bags.has(bags.row(i));
    if (!sound) atomicOr(job.fault, 1);
  }
}

class CudaBags : CudaDevice {
 public:
  explicit CudaBags(Resources& resources) : CudaDevice(resources) {}

  void pool(Bags bags) {
    if (bags.count() == 0) return;
    const Pooling job{bags, nullptr, 0, nullptr,
                      static_cast<int*>(resources().scratch(sizeof(int)))};
    ONNXOPT_CUDA(cudaMemsetAsync(job.fault, 0, sizeof(int), stream()));
    if (bags.width == 0) {
      launch(check_bags, grid(bags.count() * kThreads), stream(), job);
    } else {
      bags.half ? pool_items<Half>(job) : pool_items<float>(job);
    }
    int fault = 0;
    download(&fault, job.fault, sizeof fault);
    if (!fault) return;
    const auto indices = bring(bags.indices), offsets = bring(bags.offsets);
    report_fault(bags);
    throw BadData("the inputs changed while the op was running");
  }

 private:
  template <class Item>
  void pool_items(const Pooling& job) {
    const uintptr_t cuts = reinterpret_cast<uintptr_t>(job.bags.table) |
                           reinterpret_cast<uintptr_t>(job.bags.output) |
                           job.bags.width * sizeof(Item);
    cuts % kVectorBytes == 0 ? pool_packs<Item, kVectorBytes / sizeof(Item)>(job)
                             : pool_packs<Item, 1>(job);
  }

  template <class Item, int kCount>
  void pool_packs(Pooling job) {
    const Bags& bags = job.bags;
    const int64_t packs = bags.width / kCount;
    if (bags.indices.count >= 2 * kShortestPiece) {
      job.capacity = bags.indices.count / kShortestPiece;
      job.first_pieces = prefix_sums(PieceCounts{bags}, bags.count(), Conditions{});
      const int64_t items = checked_product(job.capacity, bags.width);
      job.pieces = static_cast<float*>(resources().scratch(checked_product(items, sizeof(float))));
      launch(pool_pieces<Item, kCount>, grid(job.capacity * packs), stream(), job);
    }
    launch(pool_bags<Item, kCount>, grid(bags.count() * packs), stream(), job);
  }
};

}  // namespace onnxopt
