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

}  // namespace onnxopt
