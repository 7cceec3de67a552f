// EmbeddingBag's loop on the CPU, over a trait `V` of vectors of floats:
//
//   Vector, kLanes
//   load(items), store(items, vector)    at any alignment, for float and for Half
//   all(item), add(a, b), divide(a, b), multiply_add(a, b, c), larger(held, next)
//
// A variant includes bag_cpu.h, then switches its instruction set on, then includes this. All that
// is defined here has internal linkage, and nothing new is included, so the linker can never pick
// a copy of a function with wider instructions for the rest of the library.
#pragma once

#include "bag_cpu.h"

// Accumulators stay in registers only if every loop over them is unrolled. In the checks, that
// would only slow the build.
#if defined(__GNUC__) && !defined(ONNXOPT_QUICK_BUILD)
#define ONNXOPT_UNROLL _Pragma("GCC unroll 8")
#else
#define ONNXOPT_UNROLL
#endif

namespace onnxopt {
namespace {

enum class Step { kAdd, kAddWeighted, kKeepLarger };

constexpr int kLineBytes = 64;
constexpr int64_t kRowsAhead = 16;

// A row need not start on a line, so its last item may lie on one more.
template <int kBytes, class Item>
inline void prefetch_items([[maybe_unused]] const Item* items, [[maybe_unused]] int64_t count) {
#ifdef __GNUC__
  ONNXOPT_UNROLL
  for (int at = 0; at < kBytes; at += kLineBytes) __builtin_prefetch(items + at / sizeof(Item));
  __builtin_prefetch(items + count - 1);
#endif
}

// The last vector ends with the panel and may overlap the one before it. Both work out the same
// values for the columns that they share, so an odd width needs no mask and no scalar tail.
template <class V, class Item, Step kStep, int kVectors>
bool pool_panel(const Bags& given, const Panel panel, const BagRange& range) {
  using Vector = typename V::Vector;
  constexpr int kBytes = kVectors * V::kLanes * sizeof(Item);
  const Bags bags = given;  // which the stores cannot alias
  const Item* const table = static_cast<const Item*>(bags.table);
  const Item* const weights = static_cast<const Item*>(bags.weights);
  const int64_t last_column = panel.width - V::kLanes;

  // Offsets that lead from here up to the horizon step over each position between, so those all
  // lie in some bag, even where offsets also go down.
  const int64_t horizon = bags.bound(range.task_last);
  if (range.first == range.task_first) {
    const int64_t start = bags.bound(range.first);
    for (int64_t i = start; i < least(start + kRowsAhead, horizon); ++i) {
      if (const int64_t row = bags.row(i); bags.has(row))
        prefetch_items<kBytes>(table + row * bags.width + panel.column, panel.width);
    }
  }

  for (int64_t b = range.first; b < range.last; ++b) {
    const Span bag = bags.span(b);
    const Vector start = V::all(kStep == Step::kKeepLarger && bag.size() > 0 ? -INFINITY : 0.0f);
    Vector held[kVectors];
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = start;

    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (i + kRowsAhead < horizon) {
        if (const int64_t row = bags.row(i + kRowsAhead); bags.has(row))
          prefetch_items<kBytes>(table + row * bags.width + panel.column, panel.width);
      }
      const int64_t row = bags.row(i);
      if (!bags.has(row)) return false;
      const Item* const items = table + row * bags.width + panel.column;
      const Vector weight = kStep == Step::kAddWeighted ? V::all(weights[i]) : start;
      ONNXOPT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vector next = V::load(items + (v + 1 < kVectors ? v * V::kLanes : last_column));
        if constexpr (kStep == Step::kAdd) held[v] = V::add(held[v], next);
        if constexpr (kStep == Step::kAddWeighted) held[v] = V::multiply_add(weight, next, held[v]);
        if constexpr (kStep == Step::kKeepLarger) held[v] = V::larger(held[v], next);
      }
    }

    if (kStep == Step::kAdd && bags.mode == Mode::kMean && bag.size() > 1) {
      const Vector count = V::all(float(bag.size()));
      ONNXOPT_UNROLL
      for (int v = 0; v < kVectors; ++v) held[v] = V::divide(held[v], count);
    }
    Item* const output = static_cast<Item*>(bags.output) + b * bags.width + panel.column;
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      V::store(output + (v + 1 < kVectors ? v * V::kLanes : last_column), held[v]);
  }
  return true;
}

template <class V, class Item, int kVectors>
PanelLoop loop_for_items(const Bags& bags, int vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return loop_for_items<V, Item, kVectors - 1>(bags, vectors);
  }
  if (bags.mode == Mode::kMax) return pool_panel<V, Item, Step::kKeepLarger, kVectors>;
  if (bags.weights) return pool_panel<V, Item, Step::kAddWeighted, kVectors>;
  return pool_panel<V, Item, Step::kAdd, kVectors>;
}

template <class V, int kMostVectors = kPanelVectors>
PanelLoop loop_for(const Bags& bags, int vectors) {
  return bags.half ? loop_for_items<V, Half, kMostVectors>(bags, vectors)
                   : loop_for_items<V, float, kMostVectors>(bags, vectors);
}

}  // namespace
}  // namespace onnxopt
