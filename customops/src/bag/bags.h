// What EmbeddingBag and BatchedEmbeddingBag compute, in terms that the CPU and the GPU share.
#pragma once

#include <vector>

#include "common/sizes.h"

namespace onnxopt {

enum class Mode { kSum, kMean, kMax };

struct BagOptions {
  Mode mode = Mode::kSum;
  bool strict = true;
};

// A row of 8 or 4 bits for each number starts with a float16 scale and a float16 bias.
constexpr int kHeaderBytes = 4;
ONNXOPT_SHARED constexpr int header_bytes(int bits) { return bits <= 8 ? kHeaderBytes : 0; }

struct Table {
  const void* data = nullptr;
  int64_t rows = 0, width = 0;  // in numbers
  int bits = 32;                // 32 or 16 for floats, 8 or 4 for codes

  int64_t row_bytes() const { return header_bytes(bits) + width * bits / 8; }
};

// Positions in `indices`; end is never below begin.
struct Span {
  int64_t begin, end;

  ONNXOPT_SHARED int64_t size() const { return end - begin; }
};

// One feature: the bags of one key, pooled from one table into a block of the output's columns.
// Everything lies in the memory of the device that runs it.
struct Bags : BagOptions {
  Table table;
  Integers indices{}, offsets{};
  int64_t first = 0, count = 0;  // of these bags among all that the offsets describe
  const void* weights = nullptr;
  void* output = nullptr;
  int64_t stride = 0;  // of the output's rows, in items
  bool half = false;   // whether weights and output are float16, which needs such a table

  ONNXOPT_SHARED int64_t offset(int64_t b) const { return offsets[first + b]; }
  // An offset as Slice reads it. That leaves a sound one as it is, and makes any safe to follow.
  ONNXOPT_SHARED int64_t bound(int64_t b) const {
    const int64_t raw = offset(b);
    return raw < 0 ? most(raw + indices.count, 0) : least(raw, indices.count);
  }
  ONNXOPT_SHARED Span span(int64_t b) const {
    const int64_t begin = bound(b);
    return {begin, most(begin, bound(b + 1))};
  }
  ONNXOPT_SHARED bool allows_offsets(int64_t b) const {
    return !strict ||
           (0 <= offset(b) && offset(b) <= offset(b + 1) && offset(b + 1) <= indices.count);
  }

  // The row that position i names, which the table may not have.
  ONNXOPT_SHARED int64_t row(int64_t i) const {
    const int64_t index = indices[i];
    return index < 0 && !strict ? index + table.rows : index;
  }
  ONNXOPT_SHARED bool has(int64_t row) const { return uint64_t(row) < uint64_t(table.rows); }
};

// One call. Its features, at least one, have the same indices, offsets and number of bags.
struct Batch {
  std::vector<Bags> features;
  bool keyed = false;  // whether errors name features and keys, which EmbeddingBag lacks

  int64_t size() const { return features[0].count; }
};

// Waits for the device once, to learn whether to throw BadData. In a CUDA graph it cannot, and
// bad data gives NaNs and a line on the standard output.
void pool_on_cuda(const Batch& batch, Resources& resources);

// Throws BadData for the first fault, if any, of a call whose integers are in host memory.
void check_data(const Batch& batch);

}  // namespace onnxopt
