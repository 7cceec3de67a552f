// Both reordering ops as one problem, in terms that the CPU and the GPU share.
//
// The input falls into groups: keys for a permute, single samples for an index select. Output
// segment j is a copy of one group, once in `lengths` and once in `values`.
#pragma once

#include "common/sizes.h"
#include "permute/request.h"

namespace onnxopt {

// Which group each output segment copies.
struct Selection {
  Integers indices;
  int64_t choices;  // an index is below this
  int64_t count;    // of segments; `indices` repeat, over the next `choices` groups each time
  int64_t groups;
  int64_t stride;  // samples in a group, if all have the same number

  // -1 for an index out of range.
  ONNXOPT_SHARED int64_t group(int64_t segment) const {
    const int64_t round = count == indices.count ? 0 : segment / indices.count;
    const int64_t index = indices[segment - round * indices.count];
    return uint64_t(index) < uint64_t(choices) ? round * choices + index : -1;
  }
};

inline Selection select(const Request& r) {
  if (!r.within_keys) return {r.indices, r.keys, r.indices.count, r.keys, r.batch};
  return {r.indices, r.batch, checked_product(r.keys, r.indices.count), r.lengths.count, 1};
}

// A copy is shared out by its work: the bytes of output, plus a little for each segment. So a huge
// segment is spread over all workers, and so is a long run of empty ones. Output rows
// segments.begin(j) to segments.begin(j + 1) come from input row segments.source(j) on.
template <class Segments>
struct Copy {
  static constexpr int64_t kWorkPerSegment = 16;

  Segments segments;
  Rows input;
  char* output;
  int64_t bytes;  // of output

  ONNXOPT_SHARED int64_t work() const { return bytes + segments.count * kWorkPerSegment; }
  // In bytes of output.
  ONNXOPT_SHARED int64_t begin(int64_t j) const { return segments.begin(j) * input.width; }
  // Add it to a position in the segment's output to get the position in the input.
  ONNXOPT_SHARED int64_t shift(int64_t j) const {
    return (segments.source(j) - segments.begin(j)) * input.width;
  }
  ONNXOPT_SHARED int64_t work_before(int64_t j) const { return begin(j) + j * kWorkPerSegment; }
  // The byte at which `done` work is cut off. j is the last segment with work_before(j) <= done.
  ONNXOPT_SHARED int64_t cut(int64_t j, int64_t done) const {
    if (j == segments.count) return bytes;
    const int64_t round = (done - j * kWorkPerSegment) & ~int64_t{127};
    return least(most(round, begin(j)), begin(j + 1));
  }
};

}  // namespace onnxopt
