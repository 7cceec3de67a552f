// EmbeddingBag's loop on the CPU, over a trait `V` of vectors of floats:
//
//   Vector, kLanes
//   load(items), store(items, vector)    at any alignment, for float and for Half
//   all(item), add(a, b), divide(a, b), multiply_add(a, b, c), larger(held, next)
//
// A variant includes bag/cpu.h, then switches its instruction set on, then includes this. All that
// is defined here has internal linkage, and nothing new is included, so the linker can never pick
// a copy of a function with wider instructions for the rest of the library.
#pragma once

#include "bag/cpu.h"

#ifdef __GNUC__
// Accumulators stay in registers only if every loop over them is unrolled.
#define ONNXOPT_UNROLL _Pragma("GCC unroll 16")
#define ONNXOPT_RARELY(condition) __builtin_expect(condition, false)
#else
#define ONNXOPT_UNROLL
#define ONNXOPT_RARELY(condition) (condition)
#endif

namespace onnxopt {
namespace {

enum class Step { kAdd, kAddWeighted, kKeepLarger };

// The last vector ends with the panel and may overlap the one before it. Both work out the same
// values for the columns that they share, so an odd width needs no mask and no scalar tail.
template <class V, class Item, class Index, Step kStep, int kVectors>
bool pool_panel(const Bags& bags, const Panel panel, const BagRange& range) {
  using Vector = typename V::Vector;
  constexpr int kBytes = kVectors * V::kLanes * sizeof(Item);
  constexpr int64_t kRowsAhead = rows_ahead(kBytes);
  // As locals, since the stores could alias `bags`.
  const Item* const table = static_cast<const Item*>(bags.table);
  const Item* const weights = static_cast<const Item*>(bags.weights);
  const Index* const indices = static_cast<const Index*>(bags.indices.data);
  const uint64_t rows = bags.rows, width = bags.width;
  const int64_t last_column = panel.width - V::kLanes, last_ahead = range.horizon - kRowsAhead;
  const uintptr_t origin = reinterpret_cast<uintptr_t>(table) + panel.column * sizeof(Item);
  // A row that does not start on a line may end on one more.
  constexpr int kGrain = kBytes < kLineBytes && kLineBytes % kBytes == 0 ? kBytes : kLineBytes;
  const bool straddles = (origin | width * sizeof(Item)) % kGrain != 0;

  for (int64_t b = range.first, begin = bags.bound(b); b < range.last; ++b) {
    const int64_t end = bags.bound(b + 1), size = end - begin;
    const Vector start = V::all(kStep == Step::kKeepLarger && size > 0 ? -INFINITY : 0.0f);
    Vector held[kVectors];
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = start;

    for (int64_t i = begin; i < end; ++i) {
      if (!ONNXOPT_RARELY(i >= last_ahead)) {
        const uintptr_t ahead = origin + uint64_t(indices[i + kRowsAhead]) * (width * sizeof(Item));
        ONNXOPT_UNROLL
        for (int at = 0; at < kBytes; at += kLineBytes) prefetch(ahead + at);
        if (straddles) prefetch(ahead + (last_column + V::kLanes) * sizeof(Item) - 1);
      }
      uint64_t row = indices[i];
      if (ONNXOPT_RARELY(row >= rows) && (row = bags.row(i)) >= rows) return false;
      const Item* const items = table + panel.column + row * width;
      const Vector weight = kStep == Step::kAddWeighted ? V::all(weights[i]) : start;
      ONNXOPT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vector next = V::load(items + (v + 1 < kVectors ? v * V::kLanes : last_column));
        if constexpr (kStep == Step::kAdd) held[v] = V::add(held[v], next);
        if constexpr (kStep == Step::kAddWeighted) held[v] = V::multiply_add(weight, next, held[v]);
        if constexpr (kStep == Step::kKeepLarger) held[v] = V::larger(held[v], next);
      }
    }

    if (kStep == Step::kAdd && bags.mode == Mode::kMean && size > 1) {
      const Vector count = V::all(float(size));
      ONNXOPT_UNROLL
      for (int v = 0; v < kVectors; ++v) held[v] = V::divide(held[v], count);
    }
    Item* const output = static_cast<Item*>(bags.output) + b * width + panel.column;
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      V::store(output + (v + 1 < kVectors ? v * V::kLanes : last_column), held[v]);
    begin = end;
  }
  return true;
}

template <class V, class Item, class Index, int kVectors>
PanelLoop loop_for_items(const Bags& bags, int vectors) {
  if constexpr (kVectors == kPanelVectors && sizeof(Item) == sizeof(float)) {
    if (vectors > kVectors) return pool_panel<V, Item, Index, Step::kAdd, kDoublePanelVectors>;
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return loop_for_items<V, Item, Index, kVectors - 1>(bags, vectors);
  }
  if (bags.mode == Mode::kMax) return pool_panel<V, Item, Index, Step::kKeepLarger, kVectors>;
  if (bags.weights) return pool_panel<V, Item, Index, Step::kAddWeighted, kVectors>;
  return pool_panel<V, Item, Index, Step::kAdd, kVectors>;
}

template <class V, int kMostVectors = kPanelVectors>
PanelLoop loop_for(const Bags& bags, int vectors) {
  if (bags.indices.width == 8) {
    return bags.half ? loop_for_items<V, Half, int64_t, kMostVectors>(bags, vectors)
                     : loop_for_items<V, float, int64_t, kMostVectors>(bags, vectors);
  }
  return bags.half ? loop_for_items<V, Half, int32_t, kMostVectors>(bags, vectors)
                   : loop_for_items<V, float, int32_t, kMostVectors>(bags, vectors);
}

}  // namespace
}  // namespace onnxopt
