// Inputs for both reordering ops: seeded random ones, broken ones, and the workloads that are
// timed.
#pragma once

#include "generator.h"
#include "permute/request.h"

namespace onnxopt::check {

enum class Form { kPermute, kVariableBatch, kSelect };

struct Case {
  Form form = Form::kPermute;
  int64_t keys = 0, batch = 0;
  List indices, lengths, batch_sizes;
  int64_t rows = 0;
  int index_width = 4, length_width = 4;
  int64_t value_width = 8, weight_width = 0;
  int64_t misalignment = 0;  // of values and weights, in rows
  std::optional<int64_t> total, total_samples;
};

class PermuteGenerator : public Generator {
 public:
  using Generator::Generator;

  Case any() {
    Case made;
    made.form = Form(below(3));
    // From nothing at all to several blocks, rounds and windows.
    made.keys = one_of({0, 1, 2, 5, 26, 700, 9000});
    made.batch = made.keys > 100 ? one_of({1, 1, 2, 3}) : one_of({0, 1, 7, 130, 1500});
    int64_t samples = made.keys * made.batch;
    if (made.form == Form::kVariableBatch)
      samples = sum(made.batch_sizes = sizes(made.keys, made.batch));
    made.rows = sum(made.lengths = sizes(samples, one_of({1, 3, 12})));
    const int64_t choices = made.form == Form::kSelect ? made.batch : made.keys;
    made.indices = below(2) ? shuffled(choices) : List(choices ? below(2 * choices + 1) : 0);
    if (sum(made.indices) == 0) {
      for (int64_t& index : made.indices) index = below(choices);
    }
    made.index_width = int(one_of({4, 8}));
    made.length_width = int(one_of({4, 8}));
    made.value_width = one_of({0, 1, 2, 3, 4, 4, 8, 8, 12, 16});
    made.weight_width = one_of({0, 0, 2, 4});
    made.misalignment = one_of({0, 0, 1, 3});
    return made;
  }

  // Gives a case with the right totals one fault.
  void spoil(Case& made) {
    const auto somewhere = [&](List& list) -> int64_t& { return list[below(list.size())]; };
    const int64_t fault = below(7);
    if (fault == 0 && made.keys && !made.indices.empty()) {
      somewhere(made.indices) =
          one_of({-1, made.form == Form::kSelect ? made.batch : made.keys, INT32_MAX});
    } else if (fault == 1 && made.lengths.size() > 1) {  // the sum stays right
      made.lengths.back() += made.lengths.front() + 1;
      made.lengths.front() = -1;
    } else if (fault == 2 && made.lengths.size() > 2) {  // and here it wraps around to be right
      made.length_width = 8;
      made.lengths[2] += made.lengths[0] + made.lengths[1] + 2;
      made.lengths[0] = made.lengths[1] = INT64_MAX;
    } else if (fault == 3 && !made.batch_sizes.empty()) {
      somewhere(made.batch_sizes) += one_of({1, 1 << 30, -(1 << 30)});
    } else if (fault == 4 && made.total_samples) {
      *made.total_samples += 3;
    } else if (fault == 5) {
      *made.total += *made.total && below(2) ? -1 : 5;
    } else {
      made.rows += made.rows && below(2) ? -1 : 1;
    }
  }

  // Key k has lists of `means[k % size]` values on average.
  Case workload(Form form, int64_t keys, int64_t batch, const List& means) {
    Case made;
    made.form = form;
    made.keys = keys;
    made.batch = batch;
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t samples = form == Form::kVariableBatch ? batch >> 2 * (key % 4) : batch;
      if (form == Form::kVariableBatch) made.batch_sizes.push_back(samples);
      for (int64_t i = 0; i < samples; ++i)
        made.lengths.push_back(below(2 * means[key % means.size()] + 1));
    }
    made.rows = sum(made.lengths);
    made.indices = shuffled(form == Form::kSelect ? batch : keys);
    return made;
  }
};

}  // namespace onnxopt::check
