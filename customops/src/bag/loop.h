// The loop that pools bags on the CPU, over a trait `V` of vectors of floats:
//
//   Vector, kLanes
//   load(items), store(items, vector)    at any alignment, for float and for Half
//   all(item), add(a, b), divide(a, b), multiply_add(a, b, c), larger(held, next)
//   decode_bytes(codes, scale, bias), decode_nibbles(codes, column, scale, bias)
//                                        code * scale + bias; the product is always exact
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

// One row of a table, from the first column of a panel on.
template <class V, int kBits>
struct Row {
  using Vector = typename V::Vector;

  Row(const uint8_t* row, int64_t panel_start) : items(row + panel_start) {
    if constexpr (kBits <= 8) {
      scale = V::all(half_at(row));
      bias = V::all(half_at(row + sizeof(Half)));
    }
  }

  Vector operator[](int64_t column) const {
    if constexpr (kBits == 32) return V::load(reinterpret_cast<const float*>(items) + column);
    if constexpr (kBits == 16) return V::load(reinterpret_cast<const Half*>(items) + column);
    if constexpr (kBits == 8) return V::decode_bytes(items + column, scale, bias);
    if constexpr (kBits == 4) return V::decode_nibbles(items, column, scale, bias);
  }

  const uint8_t* const items;
  Vector scale, bias;
};

// The last vector ends with the panel and may overlap the one before it. Both work out the same
// values for the columns that they share, so an odd width needs no mask and no scalar tail.
// `Item` is the type of the weights and of the output.
template <class V, int kBits, class Item, Step kStep, int kVectors>
bool pool_panel(const Bags& original, const Panel panel, const BagRange& range) {
  using Vector = typename V::Vector;
  constexpr int kBytes = header_bytes(kBits) + (kVectors * V::kLanes * kBits + 7) / 8;
  constexpr int64_t kRowsAhead = rows_ahead(kBytes);
  const Bags bags = original;  // in registers, since the stores could alias the original
  const Item* const weights = static_cast<const Item*>(bags.weights);
  const uint8_t* const table = static_cast<const uint8_t*>(bags.table.data);
  const uint64_t row_bytes = header_bytes(kBits) + uint64_t(bags.table.width) * kBits / 8;
  const int64_t skipped = uint64_t(panel.column) * kBits / 8;
  const int64_t last_byte = header_bytes(kBits) + uint64_t(panel.width) * kBits / 8 - 1;
  const int64_t last_column = panel.width - V::kLanes, last_ahead = range.horizon - kRowsAhead;
  const uintptr_t origin = reinterpret_cast<uintptr_t>(table) + skipped;
  // A row that does not start on a line may end on one more.
  constexpr int kGrain = kBytes < kLineBytes && kLineBytes % kBytes == 0 ? kBytes : kLineBytes;
  const bool straddles = kBits <= 8 || (origin | row_bytes) % kGrain != 0;
  const auto column = [&](int v) { return v + 1 < kVectors ? v * V::kLanes : last_column; };

  for (int64_t b = range.first, last = range.last, begin = bags.bound(b); b < last; ++b) {
    const int64_t end = bags.bound(b + 1), size = end - begin;
    const Vector start = V::all(kStep == Step::kKeepLarger && size > 0 ? -INFINITY : 0.0f);
    Vector held[kVectors];
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = start;

    for (int64_t i = begin; i < end; ++i) {
      if (!ONNXOPT_RARELY(i >= last_ahead)) {
        const uintptr_t ahead = origin + bags.indices[i + kRowsAhead] * row_bytes;
        ONNXOPT_UNROLL
        for (int at = 0; at < kBytes; at += kLineBytes) prefetch(ahead + at);
        if (straddles) prefetch(ahead + last_byte);
      }
      int64_t index = bags.indices[i];
      if (ONNXOPT_RARELY(!bags.has(index)) && !bags.has(index = original.row(i))) return false;
      const Row<V, kBits> row(table + index * row_bytes, header_bytes(kBits) + skipped);
      const Vector weight = kStep == Step::kAddWeighted ? V::all(weights[i]) : start;
      ONNXOPT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vector next = row[column(v)];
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
    Item* const output = static_cast<Item*>(bags.output) + b * bags.stride + panel.column;
    ONNXOPT_UNROLL
    for (int v = 0; v < kVectors; ++v) V::store(output + column(v), held[v]);
    begin = end;
  }
  return true;
}

template <class V, int kBits, class Item, int kVectors>
PanelLoop loop_for_bits(const Bags& bags, int vectors) {
  if constexpr (kVectors == kPanelVectors && kBits == 32) {
    if (vectors > kVectors) return pool_panel<V, kBits, Item, Step::kAdd, kDoublePanelVectors>;
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return loop_for_bits<V, kBits, Item, kVectors - 1>(bags, vectors);
  }
  if (bags.mode == Mode::kMax) return pool_panel<V, kBits, Item, Step::kKeepLarger, kVectors>;
  if (bags.weights) return pool_panel<V, kBits, Item, Step::kAddWeighted, kVectors>;
  return pool_panel<V, kBits, Item, Step::kAdd, kVectors>;
}

template <class V, int kMostVectors = kPanelVectors>
PanelLoop loop_for(const Bags& bags, int vectors) {
  if (bags.half) return loop_for_bits<V, 16, Half, kMostVectors>(bags, vectors);
  if (bags.table.bits == 32) return loop_for_bits<V, 32, float, kMostVectors>(bags, vectors);
  if (bags.table.bits == 16) return loop_for_bits<V, 16, float, kMostVectors>(bags, vectors);
  if (bags.table.bits == 8) return loop_for_bits<V, 8, float, kMostVectors>(bags, vectors);
  return loop_for_bits<V, 4, float, kMostVectors>(bags, vectors);
}

}  // namespace
}  // namespace onnxopt
