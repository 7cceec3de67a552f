// Pooling on the CPU, and its variants for several instruction sets.
#pragma once

#include <vector>

#include "bag/bags.h"
#include "bag/floats.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define ONNXOPT_AVX
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define ONNXOPT_NEON
#endif

namespace onnxopt {

// Beside these accumulators, 16 registers leave room for a weight and for temporaries.
constexpr int kPanelVectors = 8;
// A plain sum of floats needs neither, so it can take a row of twice that in one pass.
constexpr int kDoublePanelVectors = 16;

// How far the prefetches of a panel run ahead: narrow rows pass sooner, so they need more.
constexpr int64_t rows_ahead(int64_t bytes) { return bytes <= 128 ? 32 : bytes <= 256 ? 24 : 8; }
constexpr int kLineBytes = 64;

// Columns that are pooled together, in registers. They are at least one vector wide.
struct Panel {
  int64_t column, width;
};

// Bags `first` to `last`, without the latter. Indices up to the horizon may be read in advance.
struct BagRange {
  int64_t first, last, horizon;
};

// Returns false at an index out of range.
using PanelLoop = bool (*)(const Bags& bags, Panel panel, const BagRange& range);

struct CpuVariant {
  const char* name;
  int lanes;
  PanelLoop (*loop)(const Bags& bags, int vectors);
  const CpuVariant* narrower;  // takes rows of fewer than `lanes` items
};

extern const CpuVariant kPortable, kNeon, kAvx2, kAvx512;  // each only where it can be compiled

// Those that this CPU can run, from the portable one to the best.
std::vector<const CpuVariant*> cpu_variants();
const CpuVariant& best_cpu_variant();

void pool_on_cpu(const Batch& batch, Resources& resources, const CpuVariant& variant);

}  // namespace onnxopt
