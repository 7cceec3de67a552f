// Arithmetic on sizes and positions that bad data cannot overflow, for the CPU and the GPU.
#pragma once

#include "common/call.h"

namespace onnxopt {

// A size that stands for bad data or an overflow. Sums saturate at it, so a fault anywhere shows
// in the last entry of a prefix sum, and the kernels need no error flag.
constexpr int64_t kBad = INT64_MAX;

ONNXOPT_SHARED int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
ONNXOPT_SHARED int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
ONNXOPT_SHARED int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Adds two sizes, neither of them negative.
ONNXOPT_SHARED int64_t add(int64_t a, int64_t b) {
  const uint64_t sum = uint64_t(a) + uint64_t(b);
  return sum < uint64_t(kBad) ? int64_t(sum) : kBad;
}

// Multiplies two sizes. Throws BadData if the product overflows.
inline int64_t checked_product(int64_t a, int64_t b) {
  if (a != 0 && b >= kBad / a) {
    throw BadData("a size of " + std::to_string(a) + " x " + std::to_string(b) +
                  " overflows int64");
  }
  return a * b;
}

// The first of 0 to count for which `is_past` holds; it holds for none before and all after.
template <class Predicate>
ONNXOPT_SHARED int64_t first_past(int64_t count, Predicate is_past) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    is_past(middle) ? count = middle : low = middle + 1;
  }
  return low;
}

// Only a hint, which reads nothing that the program can see, so the address need not be checked.
inline void prefetch([[maybe_unused]] uintptr_t address) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
}

// Takes scratch for the count + 1 entries of a prefix sum.
inline int64_t* new_table(Resources& caller, int64_t count) {
  return static_cast<int64_t*>(caller.scratch(checked_product(add(count, 1), sizeof(int64_t))));
}

}  // namespace onnxopt
