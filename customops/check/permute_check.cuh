// Checks the CUDA kernels of both reordering ops against the CPU's, and times them.
#pragma once

#include <cstdio>

#include "baselines.cuh"
#include "memory.cuh"
#include "permute_cases.h"
#include "support.cuh"

namespace onnxopt::check {

struct Outcome {
  Bytes lengths, values, weights;
  int64_t samples = 0, rows = 0;
  std::string error;

  bool operator==(const Outcome& other) const {
    return lengths == other.lengths && values == other.values && weights == other.weights &&
           samples == other.samples && rows == other.rows && error == other.error;
  }
};

// Runs a Case without onnxruntime, in host memory or on the GPU.
class Bench final : public Memory, public Caller {
 public:
  Bench(const Case& given, cudaStream_t stream) : Memory(stream), case_(given) {
    request_.within_keys = given.form == Form::kSelect;
    request_.keys = given.keys;
    request_.batch = given.batch;
    request_.indices = integers(given.indices, given.index_width);
    request_.lengths = integers(given.lengths, given.length_width);
    if (given.form == Form::kVariableBatch)
      request_.batch_sizes = integers(given.batch_sizes, given.index_width);
    request_.values = noise(given.value_width);
    request_.weights = noise(given.weight_width);
    request_.total = given.total;
    request_.total_samples = given.total_samples;
    keep_inputs();
  }

  void run(void (*op)(const Request&, Caller&)) {
    rewind();
    op(request_, *this);
  }

  Outcome outcome(void (*op)(const Request&, Caller&)) {
    try {
      run(op);
    } catch (const BadData& fault) {
      return {{}, {}, {}, 0, 0, fault.what()};
    }
    return results();
  }

  Outcome results() {
    return {take(results_.lengths, samples_ * case_.length_width),
            take(results_.values, rows_ * case_.value_width),
            take(results_.weights, rows_ * case_.weight_width),
            samples_,
            rows_,
            ""};
  }

  Results allocate(int64_t samples, int64_t rows) override {
    samples_ = samples;
    rows_ = rows;
    return results_ = {scratch(samples * case_.length_width), place(rows, case_.value_width),
                       place(rows, case_.weight_width)};
  }

 private:
  char* place(int64_t rows, int64_t width) {
    return static_cast<char*>(scratch((case_.misalignment + rows) * width)) +
           case_.misalignment * width;
  }

  Rows noise(int64_t width) {
    std::vector<uint64_t> words(case_.rows * width / 8 + 1);
    std::generate(words.begin(), words.end(), std::mt19937_64(width));
    char* data = place(case_.rows, width);
    transfer(data, words.data(), case_.rows * width, cudaMemcpyHostToDevice);
    return {data, case_.rows, width};
  }

  const Case case_;
  Request request_;
  Results results_{};
  int64_t samples_ = 0, rows_ = 0;
};

inline Outcome on_cpu(const Case& given) { return Bench(given, nullptr).outcome(reorder_on_cpu); }
inline Outcome on_gpu(const Case& given) { return Bench(given, stream).outcome(reorder_on_cuda); }

inline Case with_totals(Case given, const Outcome& outcome) {
  given.total = outcome.rows;
  if (given.form == Form::kVariableBatch) given.total_samples = outcome.samples;
  return given;
}

// The same results without the totals, with them, and from a CUDA graph.
inline void check_results(const Case& given, const Outcome& expected, bool replay) {
  const int64_t segments = given.indices.size() * (given.form == Form::kSelect ? given.keys : 1);
  const int launches =
      std::max({int64_t(given.lengths.size()), given.keys, segments}) < kItemsPerRound ? 2 : 3;
  Bench plain(given, stream), sized(with_totals(given, expected), stream);
  // Without keys, the indices are brought to the host to be checked.
  const int waits = 1 + (given.keys == 0 && !given.indices.empty());
  require_cost("a reordering without totals", [&] { plain.run(reorder_on_cuda); }, launches, waits);
  require(plain.results() == expected, "the results differ");
  require_cost("a reordering with totals", [&] { sized.run(reorder_on_cuda); }, launches, 0);
  require(sized.results() == expected, "with totals, the results differ");
  if (!replay) return;
  const Recording recording([&] { sized.run(reorder_on_cuda); });
  sized.scramble();
  recording.replay();
  require(sized.results() == expected, "from a CUDA graph, the results differ");
  std::string error;
  try {
    Recording([&] { plain.run(reorder_on_cuda); });
  } catch (const BadData& fault) {
    error = fault.what();
  }
  require(error.find("only with the input total") != error.npos,
          "a capture does not ask for total");
}

inline void check_fault(Case given) {
  require(!on_cpu(given).error.empty(), "the CPU accepts bad data");
  Outcome marked;
  const std::string warning = printed_by([&] { marked = on_gpu(given); });
  require(marked.error.empty(), "with totals, bad data is not contained");
  require(warning.rfind("onnxopt: ", 0) == 0 && warning.find('\n') == warning.size() - 1,
          "with totals, bad data does not print one line, but '" + warning + "'");
  require(marked.lengths == Bytes(marked.lengths.size(), char(-1)) &&
              marked.values == Bytes(marked.values.size()) &&
              marked.weights == Bytes(marked.weights.size()),
          "with totals, bad data does not give lengths of -1 and zeros");
  given.total.reset();
  require(on_gpu(given) == on_cpu(given), "without a total, bad data is reported differently");
}

inline void check_permute_case(int seed) {
  PermuteGenerator generator(seed);
  const Case given = generator.any();
  const Outcome expected = on_cpu(given);
  require(expected.error.empty(), expected.error);
  check_results(given, expected, seed % 8 == 0);
  Case sized = with_totals(given, expected);
  generator.spoil(sized);
  check_fault(sized);
}

// So many lengths and segments that each part of a scan takes several rounds.
inline void check_long_scans() {
  const Case given =
      PermuteGenerator(0).workload(Form::kPermute, kThreads * kItemsPerRound, 1, {1});
  check_results(given, on_cpu(given), false);
}

// Positions in the input, in the output and inside one segment all pass 2^31.
inline void check_past_int32() {
  Case given;
  given.keys = 3;
  given.batch = 1;
  given.length_width = 8;
  given.value_width = 1;
  given.lengths = {5, (int64_t{1} << 31) + 77, 1000003};
  given.rows = sum(given.lengths);
  given.indices = {2, 1, 0, 2};
  require(on_gpu(given) == on_cpu(given), "past 2^31, the results differ");
}

inline void time_workload(const char* name, const Case& given) {
  const Outcome expected = on_cpu(given);
  const size_t bytes = expected.lengths.size() + expected.values.size();
  Memory spare(stream);
  void *from = spare.scratch(bytes), *to = spare.scratch(bytes);
  const double copy = seconds(
      [&] { ONNXOPT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)); });
  std::vector<double> times;
  for (const auto op : {reorder_on_cuda, Baseline<false>::run, Baseline<true>::run}) {
    Bench bench(with_totals(given, expected), stream);
    require(bench.outcome(op) == expected, std::string(name) + ": the results differ");
    times.push_back(seconds([&] { bench.run(op); }));
  }
  const double gigabytes = bytes / 1e9;
  std::printf("%-28s %7.1f %8.0f %8.0f %7.0f%% %12.0f %12.0f%s\n", name, bytes / 1e6,
              gigabytes / copy, gigabytes / times[0], 100 * copy / times[0], gigabytes / times[1],
              gigabytes / times[2],
              copy / times[0] < 0.8 && !kEmulated ? "  below the aim of 80%" : "");
}

// A served model makes small calls, whose time is that of their launches and waits.
inline void time_call(const char* name, const Case& given) {
  const Outcome expected = on_cpu(given);
  check_results(given, expected, false);
  Bench plain(given, stream), sized(with_totals(given, expected), stream);
  plain.run(reorder_on_cuda);
  sized.run(reorder_on_cuda);
  const Recording recording([&] { sized.run(reorder_on_cuda); });
  std::printf("%-36s %10.1f %10.1f %10.1f\n", name,
              1e6 * seconds([&] { sized.run(reorder_on_cuda); }),
              1e6 * seconds([&] { plain.run(reorder_on_cuda); }),
              1e6 * seconds([&] { recording.replay(); }));
}

// As TorchRec's modules export: int32 lengths of [keys, batch], int64 ids and float weights.
inline void time_exported_forms() {
  PermuteGenerator make(0);
  std::printf("\nMicroseconds for a call\n%-36s %10s %10s %10s\n", "26 keys", "with total",
              "without", "replayed");
  for (const int64_t batch : kEmulated ? List{2} : List{1, 512, 4096}) {
    const std::string name = "batch " + std::to_string(batch);
    time_call((name + ", lists of 1").c_str(), make.workload(Form::kPermute, 26, batch, {1}));
    Case given = make.workload(Form::kPermute, 26, batch, {20});
    time_call((name + ", lists of 20").c_str(), given);
    given.weight_width = 4;
    time_call((name + ", with weights").c_str(), given);
    given.indices.resize(13);
    time_call((name + ", half of the keys").c_str(), given);
    time_call((name + ", index select").c_str(), make.workload(Form::kSelect, 26, batch, {20}));
  }
}

inline void time_permute_workloads() {
  constexpr int64_t kScale = kEmulated ? 1 : 4096;
  PermuteGenerator make(0);
  std::printf("\nGB/s of output\n%-28s %7s %8s %8s %8s %12s %12s\n", "workload", "MB", "copy",
              "onnxopt", "of copy", "64/segment", "search/item");
  time_workload("26 keys, lists of 20", make.workload(Form::kPermute, 26, kScale, {20}));
  time_workload("the same, 16 times the batch",
                make.workload(Form::kPermute, 26, 16 * kScale, {20}));
  time_workload("8 skewed keys",
                make.workload(Form::kPermute, 8, kScale, {3000, 600, 200, 70, 20, 10, 4, 1}));
  time_workload("variable batch, long lists",
                make.workload(Form::kVariableBatch, 8, 4 * kScale, {1000, 200}));
  time_workload("short segments", make.workload(Form::kPermute, 256 * kScale, 1, {4}));
  time_workload("index select", make.workload(Form::kSelect, 26, 4 * kScale, {50}));
}

}  // namespace onnxopt::check
