// Pooling on the GPU, with the same few launches for any number of tables.
//
// A thread pools one pack of columns, and its neighbours take the rest of the row, so loads are
// coalesced at any width and threads never talk to each other. A long bag is first pooled in
// pieces, which its own threads then join in order. No sum depends on the grid or on timing.
#pragma once

#include <cstdio>
#include <map>

#include "bag/cuda_rows.cuh"
#include "common/cuda_device.cuh"

namespace onnxopt {

constexpr int64_t kShortestPiece = 128;

// A feature, and how threads share its work. A tile is one block's worth of them.
struct Feature {
  Bags bags;
  bool wide;      // whether a thread takes a wide pack of columns, or else one
  int64_t packs;  // in a row; a row of no width has one, whose thread only checks the data
  int64_t end_tile;
};

// Bags are numbered through all features, one after the other.
struct Pooling {
  const Feature* features;
  int64_t feature_count, batch_size;
  int* fault;
  const int64_t* first_pieces = nullptr;  // of each bag; null if none can be long
  // The bags of a key always fit unless they overlap. One whose pieces do not fit stays whole.
  int64_t capacity = 0;
  float* pieces = nullptr;                  // [capacity, piece_width]
  int64_t piece_width = 0, most_packs = 0;  // enough for every feature
};

// The items of a prefix sum: the pieces of each bag, or 0 for one that stays whole. Pieces grow
// with the root of the bag's size, since joining them is as serial as pooling one.
struct PieceCounts {
  Pooling job;

  __device__ int64_t operator()(int64_t bag) const {
    const Bags& bags = job.features[bag / job.batch_size].bags;
    int64_t count = bags.span(bag % job.batch_size).size() / kShortestPiece;
    for (int64_t piece = kShortestPiece; count > piece; piece *= 2) count /= 2;
    return count > 1 && bags.table.width > 0 ? count : 0;
  }
};

// Returns `work.run<bits, columns>()` for the feature's table and packs.
template <int kBits = 32, class Work>
__device__ bool dispatch(const Feature& feature, const Work& work) {
  if constexpr (kBits > 4) {
    if (feature.bags.table.bits < kBits) return dispatch<kBits / 2>(feature, work);
  }
  return feature.wide ? work.template run<kBits, wide_pack(kBits)>()
                      : work.template run<kBits, 1>();
}

// One thread's part of a piece. It returns false at bad data.
struct PieceWork {
  const Bags& bags;
  Span span;
  int64_t pack;
  float* piece;

  template <int kBits, int kCount>
  __device__ bool run() const {
    Pool<kCount> pool(bags.mode);
    const bool sound = pool.template take_rows<kBits>(bags, span, pack * kCount);
    reinterpret_cast<Pack<float, kCount>*>(piece)[pack] = pool.held;
    return sound;
  }
};

static __global__ void __launch_bounds__(kThreads) pool_pieces(const Pooling job) {
  const int64_t bag_count = job.feature_count * job.batch_size;
  const int64_t count = least(job.first_pieces[bag_count], job.capacity) * job.most_packs;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < count; at += step) {
    const int64_t piece = at / job.most_packs, pack = at % job.most_packs;
    const int64_t b =
        first_past(bag_count, [&](int64_t j) { return job.first_pieces[j + 1] > piece; });
    const int64_t first = job.first_pieces[b], last = job.first_pieces[b + 1];
    if (last > job.capacity) return;
    const Feature feature = job.features[b / job.batch_size];
    if (pack >= feature.packs) continue;
    const Span bag = feature.bags.span(b % job.batch_size);
    const int64_t size = divide_up(bag.size(), last - first),
                  begin = bag.begin + (piece - first) * size;
    const PieceWork work{feature.bags,
                         {begin, least(begin + size, bag.end)},
                         pack,
                         job.pieces + piece * job.piece_width};
    if (!dispatch(feature, work)) atomicOr(job.fault, 1);
  }
}

// One thread's part of a bag. It returns false at bad data.
struct BagWork {
  const Pooling& job;
  const Bags& bags;
  int64_t b, pack;
  Span pieces;

  template <int kBits, int kCount>
  __device__ bool run() const {
    const Span bag = bags.span(b);
    const int64_t column = pack * kCount, at = b * bags.stride + column;
    Pool<kCount> pool(bags.mode);
    if (pieces.size() > 0 && pieces.end <= job.capacity) {
#pragma unroll 4
      for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
        const Pack<float, kCount> next = *reinterpret_cast<const Pack<float, kCount>*>(
            job.pieces + piece * job.piece_width + column);
        pool.take(next.items, 1.0f);
      }
    } else if (!pool.template take_rows<kBits>(bags, bag, column)) {
      return false;
    }
    kBits == 16 && bags.half ? pool.template store<Half>(bags, bag.size(), at)
                             : pool.template store<float>(bags, bag.size(), at);
    return true;
  }

  // Rows of no width leave nothing to pool, but the data is checked all the same.
  __device__ bool check() const {
    const Span bag = bags.span(b);
    bool sound = true;
    for (int64_t i = bag.begin; i < bag.end; ++i) sound &= bags.has(bags.row(i));
    return sound;
  }
};

// A tile lies within one feature, so the threads of a block take the same branch of `dispatch`.
static __global__ void __launch_bounds__(kThreads) pool_bags(const Pooling job) {
  const int64_t tiles = job.features[job.feature_count - 1].end_tile;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t f =
        first_past(job.feature_count, [&](int64_t j) { return job.features[j].end_tile > tile; });
    const Feature feature = job.features[f];
    const int64_t at = (tile - (f ? job.features[f - 1].end_tile : 0)) * kThreads + threadIdx.x;
    const int64_t b = at / feature.packs, bag = f * job.batch_size + b;
    if (b >= job.batch_size) continue;
    const Span pieces =
        job.first_pieces ? Span{job.first_pieces[bag], job.first_pieces[bag + 1]} : Span{0, 0};
    const BagWork work{job, feature.bags, b, at % feature.packs, pieces};
    const bool sound = feature.bags.allows_offsets(b) &&
                       (feature.bags.table.width ? dispatch(feature, work) : work.check());
    if (!sound) atomicOr(job.fault, 1);
  }
}

// A CUDA graph cannot raise an error, so there bad data gives NaNs and a line of output.
static __global__ void mark_fault(const Pooling job, const bool keyed) {
  if (*job.fault == 0) return;
  const Bags& first = job.features[0].bags;
  const int64_t bytes = first.count * first.stride * (first.half ? sizeof(Half) : sizeof(float));
  for (int64_t i = threadIdx.x; i < bytes; i += kThreads)
    static_cast<unsigned char*>(first.output)[i] = 0xFF;
  if (threadIdx.x == 0) {
    printf("onnxopt: %s: an offset or an index is bad, so its output is NaN\n",
           keyed ? "BatchedEmbeddingBag" : "EmbeddingBag");
  }
}

class CudaBags : CudaDevice {
 public:
  explicit CudaBags(Resources& resources) : CudaDevice(resources) {}

  void pool(const Batch& batch) {
    if (batch.size() == 0) return;
    const std::vector<Feature> features = share_out(batch);  // which outlives its upload
    const void* uploaded = upload(features.data(), features.size() * sizeof(Feature));
    Pooling job{static_cast<const Feature*>(uploaded), int64_t(features.size()), batch.size(),
                static_cast<int*>(resources().scratch(sizeof(int)))};
    ONNXOPT_CUDA(cudaMemsetAsync(job.fault, 0, sizeof(int), stream()));
    pool_long_bags(features, job);
    launch(pool_bags, grid(features.back().end_tile * kThreads), stream(), job);
    if (capturing()) return launch(mark_fault, 1, stream(), job, batch.keyed);
    int fault = 0;
    download(&fault, job.fault, sizeof fault);
    if (fault) report(batch);
  }

 private:
  static bool is_aligned(const Bags& bags) {
    const Table& table = bags.table;
    const uintptr_t written = reinterpret_cast<uintptr_t>(bags.output) |
                              uintptr_t(bags.stride * (bags.half ? sizeof(Half) : sizeof(float)));
    const size_t load = table.bits <= 8 ? sizeof(uint32_t) : kVectorBytes;
    return table.width % wide_pack(table.bits) == 0 && written % kVectorBytes == 0 &&
           reinterpret_cast<uintptr_t>(table.data) % load == 0;
  }

  static std::vector<Feature> share_out(const Batch& batch) {
    std::vector<Feature> features;
    int64_t tiles = 0;
    for (const Bags& bags : batch.features) {
      const bool wide = is_aligned(bags);
      const int64_t packs = most(1, bags.table.width / (wide ? wide_pack(bags.table.bits) : 1));
      tiles += divide_up(bags.count * packs, kThreads);
      features.push_back({bags, wide, packs, tiles});
    }
    return features;
  }

  // Pools their pieces, and tells the job where those lie.
  void pool_long_bags(const std::vector<Feature>& features, Pooling& job) {
    const int64_t indices = features[0].bags.indices.count;
    std::map<int64_t, int64_t> readers;  // of each key
    int64_t most_readers = 0, widest = 0;
    for (const Feature& feature : features) {
      most_readers = most(most_readers, ++readers[feature.bags.first]);
      widest = most(widest, feature.bags.table.width);
      job.most_packs = most(job.most_packs, feature.packs);
    }
    if (indices < 2 * kShortestPiece || widest == 0) return;
    job.capacity = checked_product(indices / kShortestPiece, most_readers);
    job.piece_width = divide_up(widest, kWidestPack) * kWidestPack;
    const int64_t items = checked_product(job.capacity, job.piece_width);
    job.pieces = static_cast<float*>(resources().scratch(checked_product(items, sizeof(float))));
    job.first_pieces = prefix_sums(PieceCounts{job}, job.feature_count * job.batch_size);
    launch(pool_pieces, grid(job.capacity * job.most_packs), stream(), job);
  }

  [[noreturn]] void report(Batch batch) {
    Integers indices = batch.features[0].indices, offsets = batch.features[0].offsets;
    const auto index_copy = bring(indices), offset_copy = bring(offsets);
    for (Bags& bags : batch.features) {
      bags.indices = indices;
      bags.offsets = offsets;
    }
    check_data(batch);
    throw BadData(kInputsChanged);
  }
};

}  // namespace onnxopt
