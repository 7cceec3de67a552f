// Inputs for EmbeddingBag: seeded random ones, broken ones, and the workloads that are timed.
#pragma once

#include "bag/bags.h"
#include "bag/floats.h"
#include "cases.h"

namespace onnxopt::check {

struct BagCase : BagOptions {
  int64_t rows = 0, width = 0;
  bool half = false;
  std::vector<float> table;
  std::optional<std::vector<float>> weights;
  List indices, offsets{0};
  int index_width = 8, offset_width = 8;
  int64_t misalignment = 0;  // of the table and the output, in items
};

class BagGenerator : public Generator {
 public:
  using Generator::Generator;

  BagCase any_bags() {
    BagCase made;
    made.mode = Mode(below(3));
    made.strict = below(2);
    made.half = below(2);
    made.rows = one_of({1, 7, 300});
    const int64_t count = one_of({0, 1, 2, 40, 40, 1500});
    const List lengths = sizes(count, count > 100 ? 2 : one_of({1, 9, 200}));
    made.width = sum(lengths) > 5000 ? one_of({0, 1, 4, 8, 19, 24})
                                     : one_of({0, 3, 16, 64, 128, below(300)});
    fill(made, lengths, made.mode == Mode::kSum && below(2));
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
    made.table = numbers(made.rows * made.width, 64, 8);
    if (weighted) made.weights = numbers(made.indices.size(), 8, 4);
    for (const float special : {NAN, INFINITY, -INFINITY, -0.0f}) {
      if (!made.table.empty() && below(2)) made.table[below(made.table.size())] = special;
    }
  }

  // Gives a case with at least one bag one fault.
  void spoil_bags(BagCase& made) {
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

  BagCase bag_workload(int64_t rows, int64_t width, bool half, int64_t count, int64_t mean) {
    BagCase made;
    made.rows = rows;
    made.width = width;
    made.half = half;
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
