// One GPU thread's columns of a bag, from a table of any kind.
#pragma once

#include <type_traits>

#include "bag/bags.h"
#include "bag/floats.h"
#include "common/cuda_launch.cuh"

namespace onnxopt {

constexpr int kRowsInFlight = 4;  // loaded by each thread before it uses any

// The columns of one thread, where rows are aligned: 16 bytes of floats, or 4 bytes of codes.
ONNXOPT_SHARED constexpr int wide_pack(int bits) { return bits == 32 || bits == 8 ? 4 : 8; }
constexpr int kWidestPack = 8;

template <class Item, int kCount>
struct alignas(sizeof(Item) * kCount < kVectorBytes ? sizeof(Item) * kCount : kVectorBytes) Pack {
  Item items[kCount];
};

// `kCount` columns of a row, as they lie in the table.
template <int kBits, int kCount, bool kCoded = kBits <= 8>
struct Columns {
  using Items = Pack<std::conditional_t<kBits == 32, float, Half>, kCount>;

  __device__ void load(const Table& table, int64_t row, int64_t column) {
    pack = static_cast<const Items*>(table.data)[(row * table.width + column) / kCount];
  }
  __device__ float operator[](int c) const { return widen(pack.items[c]); }

  Items pack;
};

template <int kBits, int kCount>
struct Columns<kBits, kCount, true> {
  __device__ void load(const Table& table, int64_t row, int64_t column) {
    constexpr int kPerByte = 8 / kBits;
    const uint8_t* bytes =
        static_cast<const uint8_t*>(table.data) + row * (kHeaderBytes + table.width / kPerByte);
    if constexpr (kCount == 1) {
      header = half_at(bytes).bits | uint32_t{half_at(bytes + sizeof(Half)).bits} << 16;
      codes = kBits == 8 ? bytes[kHeaderBytes + column] : nibble(bytes + kHeaderBytes, column);
    } else {
      header = *reinterpret_cast<const uint32_t*>(bytes);
      codes = *reinterpret_cast<const uint32_t*>(bytes + kHeaderBytes + column / kPerByte);
    }
  }
  __device__ float operator[](int c) const {
    return fmaf(float(codes >> c * kBits & ((1 << kBits) - 1)), widen(Half{uint16_t(header)}),
                widen(Half{uint16_t(header >> 16)}));
  }

  uint32_t header, codes;
};

// One thread's columns while it takes in rows.
template <int kCount>
struct Pool {
  __device__ explicit Pool(Mode mode) : keeps_larger(mode == Mode::kMax) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) held.items[c] = keeps_larger ? -INFINITY : 0.0f;
  }

  template <class Numbers>
  __device__ void take(const Numbers& numbers, float weight) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float next = numbers[c];
      held.items[c] =
          keeps_larger ? larger(held.items[c], next) : fmaf(weight, next, held.items[c]);
    }
  }

  // Returns false at an index out of range.
  template <int kBits>
  __device__ bool take_rows(const Bags& bags, Span span, int64_t column) {
    for (int64_t i = span.begin; i < span.end; i += kRowsInFlight) {
      // Past the end the last row is read again, so that no branch comes between the loads.
      int64_t rows[kRowsInFlight];
      bool sound = true;
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        rows[r] = bags.row(least(i + r, span.end - 1));
        sound &= bags.has(rows[r]);
      }
      if (!sound) return false;
      Columns<kBits, kCount> loaded[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) loaded[r].load(bags.table, rows[r], column);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (i + r < span.end) take(loaded[r], weight(bags, i + r));
      }
    }
    return true;
  }

  __device__ static float weight(const Bags& bags, int64_t i) {
    if (!bags.weights) return 1.0f;
    return bags.half ? widen(static_cast<const Half*>(bags.weights)[i])
                     : static_cast<const float*>(bags.weights)[i];
  }

  // Writes the result for a bag of `size` rows.
  template <class Item>
  __device__ void store(const Bags& bags, int64_t size, int64_t at) const {
    Pack<Item, kCount> result;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float value = held.items[c];
      narrow(size == 0                  ? 0.0f
             : bags.mode == Mode::kMean ? value / float(size)
                                        : value,
             result.items[c]);
    }
    *reinterpret_cast<Pack<Item, kCount>*>(static_cast<Item*>(bags.output) + at) = result;
  }

  const bool keeps_larger;
  Pack<float, kCount> held;
};

}  // namespace onnxopt
