// What EmbeddingBag computes, in terms that the CPU and the GPU share.
#pragma once

#include "common/sizes.h"

namespace onnxopt {

enum class Mode { kSum, kMean, kMax };

struct BagOptions {
  Mode mode = Mode::kSum;
  bool strict = true;
};

// Positions in `indices`; end is never below begin.
struct Span {
  int64_t begin, end;

  ONNXOPT_SHARED int64_t size() const { return end - begin; }
};

// One call. Everything lies in the memory of the device that runs it.
struct Bags : BagOptions {
  const void* table = nullptr;
  int64_t rows = 0, width = 0;  // in items
  bool half = false;            // whether table, weights and output are float16
  Integers indices{}, offsets{};
  const void* weights = nullptr;
  void* output = nullptr;

  ONNXOPT_SHARED int64_t count() const { return offsets.count - 1; }
  ONNXOPT_SHARED int item_size() const { return half ? 2 : 4; }

  // An offset as Slice reads it. That leaves a sound one as it is, and makes any safe to follow.
  ONNXOPT_SHARED int64_t bound(int64_t b) const {
    const int64_t offset = offsets[b];
    return offset < 0 ? most(offset + indices.count, 0) : least(offset, indices.count);
  }
  ONNXOPT_SHARED Span span(int64_t b) const {
    const int64_t begin = bound(b);
    return {begin, most(begin, bound(b + 1))};
  }
  ONNXOPT_SHARED bool allows_offsets(int64_t b) const {
    return !strict ||
           (0 <= offsets[b] && offsets[b] <= offsets[b + 1] && offsets[b + 1] <= indices.count);
  }

  // The row that position i names, which the table may not have.
  ONNXOPT_SHARED int64_t row(int64_t i) const {
    const int64_t index = indices[i];
    return index < 0 && !strict ? index + rows : index;
  }
  ONNXOPT_SHARED bool has(int64_t row) const { return uint64_t(row) < uint64_t(rows); }
};

// Waits for the device once, to learn whether to throw BadData.
void pool_on_cuda(const Bags& bags, Resources& resources);

// Throws BadData for the first fault, if any, of a call whose integers are in host memory.
void report_fault(const Bags& bags);

}  // namespace onnxopt
