// Checks every CPU variant of EmbeddingBag and its CUDA kernels against the portable variant.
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
  BagBench(const BagCase& given, cudaStream_t stream) : Memory(stream), bags_{BagOptions(given)} {
    bags_.rows = given.rows;
    bags_.width = given.width;
    bags_.half = given.half;
    bags_.indices = integers(given.indices, given.index_width);
    bags_.offsets = integers(given.offsets, given.offset_width);
    bags_.table = items(given.table, given.misalignment);
    if (given.weights) bags_.weights = items(*given.weights, 0);
    bags_.output = items(std::vector<float>(bags_.count() * bags_.width, 777), given.misalignment);
    keep_inputs();
  }

  // A null variant means the GPU.
  void run(const CpuVariant* variant) {
    rewind();
    variant ? pool_on_cpu(bags_, *this, *variant) : pool_on_cuda(bags_, *this);
  }

  Pooled outcome(const CpuVariant* variant) {
    try {
      run(variant);
    } catch (const BadData& fault) {
      return {{}, fault.what()};
    }
    std::vector<uint32_t> bits(bags_.count() * bags_.width);
    const Bytes bytes = take(bags_.output, bits.size() * bags_.item_size());
    for (size_t i = 0; i < bits.size(); ++i) {
      const float value = bags_.half ? widen(reinterpret_cast<const Half*>(bytes.data())[i])
                                     : reinterpret_cast<const float*>(bytes.data())[i];
      bits[i] = value == value ? same_bits<uint32_t>(value) : UINT32_MAX;
    }
    return {bits, ""};
  }

 private:
  void* items(const std::vector<float>& values, int64_t misalignment) {
    std::vector<Half> halves(bags_.half ? values.size() : 0);
    for (size_t i = 0; i < halves.size(); ++i) narrow(values[i], halves[i]);
    const size_t skipped = misalignment * bags_.item_size(),
                 bytes = values.size() * bags_.item_size();
    void* data = static_cast<char*>(scratch(skipped + bytes)) + skipped;
    transfer(data, bags_.half ? static_cast<const void*>(halves.data()) : values.data(), bytes,
             cudaMemcpyHostToDevice);
    return data;
  }

  Bags bags_;
};

// Returns what they agree on.
inline Pooled compare_variants(const BagCase& given) {
  const Pooled expected = BagBench(given, nullptr).outcome(&kPortable);
  for (const CpuVariant* variant : cpu_variants()) {
    require(variant == &kPortable || BagBench(given, nullptr).outcome(variant) == expected,
            std::string("EmbeddingBag differs with ") + variant->name + " at width " +
                std::to_string(given.width));
  }
  return expected;
}

inline Pooled compare_devices(const BagCase& given) {
  const Pooled expected = compare_variants(given);
  require(BagBench(given, stream).outcome(nullptr) == expected, "EmbeddingBag differs on the GPU");
  return expected;
}

inline void check_one_wait([[maybe_unused]] const BagCase& given) {
#ifdef ONNXOPT_EMULATED
  BagBench bench(given, stream);
  const int64_t before = emulation::synchronizations();
  bench.run(nullptr);
  require(emulation::synchronizations() == before + 1, "EmbeddingBag did not wait exactly once");
#endif
}

inline void check_bag_case(int seed) {
  BagGenerator generator(seed);
  BagCase given = generator.any_bags();
  const std::string error = compare_devices(given).second;
  require(error.empty(), error);
  if (given.offsets.size() == 1) return;
  if (seed % 8 == 0) check_one_wait(given);
  generator.spoil_bags(given);
  require(!compare_devices(given).second.empty(), "EmbeddingBag accepts bad data");
}

// Reaches each loop of each variant, with a last vector that overlaps and with one that does not.
inline void check_bag_widths() {
  BagGenerator generator(0);
  for (int64_t width = 1; width <= 264; width += width < 4 ? 1 : width % 4 ? 1 : 3) {
    for (int kind = 0; kind < 16; ++kind) {
      BagCase given;
      given.rows = 5;
      given.width = width;
      given.half = kind & 1;
      given.mode = Mode(kind / 4 % 3);
      generator.fill(given, {2, 0, 35, 1}, kind >= 12);
      given.index_width = kind & 2 ? 8 : 4;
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
  given.width = 1 << 16;
  for (int i = 0; i < 2 << 16; ++i) given.table.push_back(widen(Half{uint16_t(i + (i >> 16))}));
  given.indices = {0, 0, 1, 0, 1, 1};
  given.offsets = {0, 1, 3, 6};
  for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kMax}) {
    given.mode = mode;
    compare_devices(given);
  }
}

inline void time_bag_workload(const char* name, const BagCase& given) {
  compare_devices(given);
  BagBench bench(given, stream);
  const double bytes =
      double(given.offsets.back() - given.offsets.front()) * given.width * (given.half ? 2 : 4);
  std::printf("%-28s %7.1f %8.0f\n", name, bytes / 1e6,
              bytes / 1e9 / seconds([&] { bench.run(nullptr); }));
}

inline void time_bag_workloads() {
  constexpr int64_t kScale = kEmulated ? 1 : 1024, kRows = 1000 * kScale;
  BagGenerator make(0);
  std::printf("\nEmbeddingBag, GB/s of rows read\n%-28s %7s %8s\n", "workload", "MB", "onnxopt");
  time_bag_workload("lists of 20, width 64", make.bag_workload(kRows, 64, false, 64 * kScale, 20));
  time_bag_workload("the same in float16", make.bag_workload(kRows, 64, true, 64 * kScale, 20));
  time_bag_workload("lists of 20, width 17", make.bag_workload(kRows, 17, false, 64 * kScale, 20));
  time_bag_workload("8 long lists, width 64", make.bag_workload(kRows, 64, false, 8, 200 * kScale));
}

}  // namespace onnxopt::check
