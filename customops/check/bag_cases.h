// Inputs for both ops on bags: seeded random ones, broken ones, and the workloads that are timed.
#pragma once

#include <optional>

#include "bag/bags.h"
#include "bag/floats.h"
#include "generator.h"

namespace onnxopt::check {

// Each has a table of its own, which the generator fills.
struct FeatureCase {
  int64_t width = 0;
  int bits = 32;
  Mode mode = Mode::kSum;
  int64_t key = 0;
  std::vector<uint8_t> table{};
};

struct BagCase {
  std::vector<FeatureCase> features;
  int64_t key_count = 1, rows = 0;
  bool strict = true, half = false;
  std::optional<std::vector<float>> weights;
  List indices, offsets{0};
  int index_width = 8, offset_width = 8;
  int64_t misalignment = 0;  // of the tables and the output, in items
};

// As float16, or else as they are.
inline std::vector<uint8_t> bytes_of(const std::vector<float>& numbers, bool half) {
  std::vector<Half> halves(half ? numbers.size() : 0);
  for (size_t i = 0; i < halves.size(); ++i) narrow(numbers[i], halves[i]);
  const auto* bytes =
      static_cast<const uint8_t*>(half ? static_cast<const void*>(halves.data()) : numbers.data());
  return {bytes, bytes + numbers.size() * (half ? 2 : 4)};
}

class BagGenerator : public Generator {
 public:
  using Generator::Generator;

  // A call of EmbeddingBag, or one of BatchedEmbeddingBag that reads each key at least once.
  BagCase any() {
    BagCase made;
    const bool batched = below(2), weighted = below(4) == 0;
    made.strict = batched || below(2);
    made.half = !batched && below(2);
    made.rows = one_of({1, 7, 300});
    made.key_count = batched ? one_of({1, 2, 5}) : 1;
    const int64_t count = divide_up(one_of({0, 1, 2, 40, 40, 1500}), made.key_count);
    const List lengths = sizes(count * made.key_count, count > 100 ? 2 : one_of({1, 9, 200}));
    const bool aligned = below(3) == 0;
    for (int64_t f = made.key_count + (batched ? below(4) : 0); f-- > 0;) {
      const int bits = batched ? 4 << below(4) : made.half ? 16 : 32;
      const int64_t width = sum(lengths) > 5000 ? one_of({0, 1, 4, 8, 19, 24})
                                                : one_of({0, 3, 16, 64, 128, below(300)});
      const int64_t unit = aligned ? 8 : bits == 4 ? 2 : 1;
      made.features.push_back({divide_up(width, unit) * unit, bits,
                               weighted ? Mode::kSum : Mode(below(3)), f % made.key_count});
    }
    fill(made, lengths, weighted);
    if (!made.strict) loosen(made);
    return made;
  }

  // Gives the case random data, in bags of these lengths between indices that must not be read.
  void fill(BagCase& made, const List& lengths, bool weighted) {
    made.offsets = {one_of({0, 0, 5})};
    made.indices.assign(made.offsets[0], INT32_MAX);
    for (const int64_t length : lengths) made.offsets.push_back(made.offsets.back() + length);
    while (int64_t(made.indices.size()) < made.offsets.back())
      made.indices.push_back(below(made.rows));
    made.indices.resize(made.indices.size() + one_of({0, 0, 40}), INT32_MIN);
    made.index_width = int(one_of({4, 8}));
    made.offset_width = int(one_of({4, 8}));
    made.misalignment = one_of({0, 0, 0, 1});
    if (weighted) made.weights = numbers(made.indices.size(), 8, 4);
    for (FeatureCase& feature : made.features)
      feature.table = feature.bits > 8 ? floats(feature, made.rows) : codes(feature, made.rows);
  }

  // Gives a case with at least one bag one fault.
  void spoil(BagCase& made) {
    const int64_t count = made.indices.size(), b = below(made.offsets.size() - 1);
    const int64_t far = made.offset_width == 8 ? INT64_MAX : INT32_MAX;
    if (made.strict && below(2)) {
      made.offsets[b + 1] = one_of({-1, made.offsets[b] - 1, count + 1, far, -far - 1});
      return;
    }
    const int64_t wild =
        made.index_width == 8 ? one_of({int64_t{1} << 32, INT64_MAX, INT64_MIN}) : INT32_MIN;
    const int64_t index = one_of({made.rows, made.strict ? -1 : -made.rows - 1, wild});
    if (made.strict && made.offsets.back() > made.offsets.front()) {
      made.indices[made.offsets.front() + below(made.offsets.back() - made.offsets.front())] =
          index;
      return;
    }
    made.indices.push_back(index);
    if (made.weights) made.weights->push_back(1);
    made.offsets.back() = count + 1;
    made.offsets.end()[-2] = least(made.offsets.end()[-2], made.strict ? count : 0);
  }

  // `count` bags in all, for as many keys as there are tables.
  BagCase workload(int64_t tables, int64_t rows, int64_t width, int bits, int64_t count,
                   int64_t mean) {
    BagCase made;
    made.key_count = tables;
    made.rows = rows;
    for (int64_t key = 0; key < tables; ++key)
      made.features.push_back({width, bits, Mode::kSum, key});
    List lengths(count);
    for (int64_t& length : lengths) length = below(2 * mean + 1);
    fill(made, lengths, false);
    made.misalignment = 0;
    return made;
  }

 private:
  // So coarse that float16 holds them, and that sums of their products are exact in any order.
  std::vector<float> numbers(int64_t count, int steps, float steps_per_unit) {
    std::vector<float> drawn(count);
    for (float& number : drawn) number = (below(2 * steps + 1) - steps) / steps_per_unit;
    return drawn;
  }

  std::vector<uint8_t> floats(const FeatureCase& feature, int64_t rows) {
    std::vector<float> table = numbers(rows * feature.width, 64, 8);
    for (const float special : {NAN, INFINITY, -INFINITY, -0.0f}) {
      if (!table.empty() && below(2)) table[below(table.size())] = special;
    }
    return bytes_of(table, feature.bits == 16);
  }

  // Their numbers lie within 20 of zero, in steps of a sixteenth.
  std::vector<uint8_t> codes(const FeatureCase& feature, int64_t rows) {
    std::vector<uint8_t> table;
    for (int64_t row = 0; row < rows; ++row) {
      const std::vector<float> header{(below(3) - 1) / 16.0f, (below(17) - 8) / 2.0f};
      for (const uint8_t byte : bytes_of(header, true)) table.push_back(byte);
      for (int64_t i = 0; i < feature.width * feature.bits / 8; ++i) table.push_back(below(256));
    }
    return table;
  }

  // Uses what only strict=0 allows. Bags that overlap may have more pieces than the GPU has room
  // for.
  void loosen(BagCase& made) {
    const int64_t count = made.indices.size();
    for (int64_t& index : made.indices) index = below(2 * made.rows) - made.rows;
    for (int i = 0; i < 6; ++i) {
      made.offsets[below(made.offsets.size())] =
          one_of({0, -1, -below(count + 1), count + 9, INT32_MIN, INT32_MAX});
    }
  }
};

}  // namespace onnxopt::check
