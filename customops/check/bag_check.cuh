// Checks every CPU variant of the ops on bags and their CUDA kernels against the portable variant.
#pragma once

#include <cstdio>

#include "bag/cpu.h"
#include "bag_cases.h"
#include "memory.cuh"
#include "support.cuh"

namespace onnxopt::check {

// The bits of the output as floats, with one pattern for all NaNs, or else an error.
using Pooled = std::pair<std::vector<uint32_t>, std::string>;

class BagBench final : public Memory {
 public:
  BagBench(const BagCase& given, cudaStream_t stream) : Memory(stream) {
    Bags bags;
    bags.strict = given.strict;
    bags.half = given.half;
    bags.indices = integers(given.indices, given.index_width);
    bags.offsets = integers(given.offsets, given.offset_width);
    bags.count = (bags.offsets.count - 1) / given.key_count;
    if (given.weights) bags.weights = place(bytes_of(*given.weights, given.half), 0);
    for (const FeatureCase& feature : given.features) bags.stride += feature.width;
    const int item_size = given.half ? 2 : 4;
    char* output = place(bytes_of(std::vector<float>(bags.count * bags.stride, 777), given.half),
                         given.misalignment * item_size);
    for (const FeatureCase& feature : given.features) {
      bags.mode = feature.mode;
      bags.first = feature.key * bags.count;
      bags.table = {place(feature.table, given.misalignment * divide_up(feature.bits, 8)),
                    given.rows, feature.width, feature.bits};
      bags.output = output;
      output += bags.count ? feature.width * item_size : 0;
      batch_.features.push_back(bags);
    }
    batch_.keyed = given.features.size() > 1;
    keep_inputs();
  }

  // A null variant means the GPU.
  void run(const CpuVariant* variant) {
    rewind();
    variant ? pool_on_cpu(batch_, *this, *variant) : pool_on_cuda(batch_, *this);
  }

  Pooled outcome(const CpuVariant* variant) {
    try {
      run(variant);
    } catch (const BadData& fault) {
      return {{}, fault.what()};
    }
    return results();
  }

  Pooled replayed() {
    outcome(nullptr);  // which takes the scratch, as a capture must not
    const Recording recording([&] { run(nullptr); });
    const Bags& bags = batch_.features[0];
    scramble();
    ONNXOPT_CUDA(cudaMemsetAsync(bags.output, 0x55, bags.count * bags.stride * (bags.half ? 2 : 4),
                                 check::stream));
    recording.replay();
    return results();
  }

 private:
  Pooled results() {
    const Bags& bags = batch_.features[0];
    std::vector<uint32_t> bits(bags.count * bags.stride);
    const Bytes bytes = take(bags.output, bits.size() * (bags.half ? 2 : 4));
    for (size_t i = 0; i < bits.size(); ++i) {
      const float value = bags.half ? widen(reinterpret_cast<const Half*>(bytes.data())[i])
                                    : reinterpret_cast<const float*>(bytes.data())[i];
      bits[i] = value == value ? same_bits<uint32_t>(value) : UINT32_MAX;
    }
    return {bits, ""};
  }

  char* place(const std::vector<uint8_t>& bytes, size_t skipped) {
    char* data = static_cast<char*>(scratch(skipped + bytes.size())) + skipped;
    transfer(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
    return data;
  }

  Batch batch_;
};

// Returns what they agree on.
inline Pooled compare_variants(const BagCase& given) {
  const Pooled expected = BagBench(given, nullptr).outcome(&kPortable);
  for (const CpuVariant* variant : cpu_variants()) {
    require(variant == &kPortable || BagBench(given, nullptr).outcome(variant) == expected,
            std::string("the bags differ with ") + variant->name + " at width " +
                std::to_string(given.features[0].width));
  }
  return expected;
}

inline Pooled compare_devices(const BagCase& given) {
  const Pooled expected = compare_variants(given);
  require(BagBench(given, stream).outcome(nullptr) == expected, "the bags differ on the GPU");
  return expected;
}

// However many tables there are: one launch, and up to three more if a bag may be long.
inline void check_launches_and_waits(const BagCase& given) {
  BagBench bench(given, stream);
  require_cost("the bags", [&] { bench.run(nullptr); }, given.indices.size() < 256 ? 1 : 4, 1);
}

inline void check_replay(const BagCase& given, const Pooled& expected) {
  Pooled found;
  const std::string printed = printed_by([&] { found = BagBench(given, stream).replayed(); });
  if (expected.second.empty()) {
    require(found == expected && printed.empty(), "from a CUDA graph, the bags differ");
  } else {
    require(found.first == std::vector<uint32_t>(found.first.size(), UINT32_MAX) &&
                printed.rfind("onnxopt: ", 0) == 0,
            "in a CUDA graph, the bags do not mark bad data");
  }
}

inline void check_bag_case(int seed) {
  BagGenerator generator(seed);
  BagCase given = generator.any();
  const Pooled pooled = compare_devices(given);
  require(pooled.second.empty(), pooled.second);
  if (given.offsets.size() == 1) return;
  if (seed % 8 == 0) check_launches_and_waits(given);
  if (seed % 4 == 0) check_replay(given, pooled);
  generator.spoil(given);
  const Pooled refused = compare_devices(given);
  require(!refused.second.empty(), "the bags accept bad data");
  if (seed % 4 == 0) check_replay(given, refused);
}

// A CUDA graph needs several launches to carry the list of so many features.
inline void check_replay_of_many_tables() {
  const BagCase given = BagGenerator(0).workload(60, 9, 8, 32, 60, 2);
  check_replay(given, compare_variants(given));
}

// Reaches each loop of each variant, with a last vector that overlaps and with one that does not.
inline void check_bag_widths() {
  BagGenerator generator(0);
  for (int64_t width = 1; width <= 264; width += width < 4 ? 1 : width % 4 ? 1 : 3) {
    for (int kind = 0; kind < 20; ++kind) {
      BagCase given;
      given.rows = 5;
      given.half = kind >= 16;
      const int bits = given.half ? 16 : 4 << kind / 4;
      given.features.push_back({width + (bits == 4 ? width % 2 : 0), bits, Mode(kind % 4 % 3)});
      generator.fill(given, {2, 0, 35, 1}, kind % 4 == 3);
      const std::string error = compare_variants(given).second;
      require(error.empty(), error);
    }
  }
}

// Our conversions against the hardware's. The mean of two neighbours is a tie in the rounding, and
// their sum may overflow.
inline void check_every_half() {
  BagCase given;
  given.half = true;
  given.rows = 2;
  std::vector<float> table;
  for (int i = 0; i < 2 << 16; ++i) table.push_back(widen(Half{uint16_t(i + (i >> 16))}));
  given.features.push_back({1 << 16, 16, Mode::kSum, 0, bytes_of(table, true)});
  given.indices = {0, 0, 1, 0, 1, 1};
  given.offsets = {0, 1, 3, 6};
  for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kMax}) {
    given.features[0].mode = mode;
    compare_devices(given);
  }
}

inline void time_bag_workload(const char* name, const BagCase& given) {
  compare_devices(given);
  BagBench bench(given, stream);
  const double bytes = double(given.offsets.back() - given.offsets.front()) *
                       given.features[0].table.size() / given.rows;
  std::printf("%-28s %7.1f %8.0f\n", name, bytes / 1e6,
              bytes / 1e9 / seconds([&] { bench.run(nullptr); }));
}

inline void time_bag_workloads() {
  constexpr int64_t kScale = kEmulated ? 1 : 1024, kRows = 1000 * kScale;
  BagGenerator make(0);
  std::printf("\nBags, GB/s of rows read\n%-28s %7s %8s\n", "workload", "MB", "onnxopt");
  time_bag_workload("lists of 20, width 64", make.workload(1, kRows, 64, 32, 64 * kScale, 20));
  time_bag_workload("lists of 20, width 17", make.workload(1, kRows, 17, 32, 64 * kScale, 20));
  time_bag_workload("8 long lists, width 64", make.workload(1, kRows, 64, 32, 8, 200 * kScale));
  for (const int bits : {32, 16, 8, 4}) {
    time_bag_workload(("26 tables of " + std::to_string(bits) + " bits").c_str(),
                      make.workload(26, kRows / 10, 64, bits, 26 * 4 * kScale, 20));
  }
}

}  // namespace onnxopt::check
