// The seeded random numbers that the cases of all ops are made from.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

namespace onnxopt::check {

using List = std::vector<int64_t>;

inline int64_t sum(const List& list) {
  return std::accumulate(list.begin(), list.end(), int64_t{0});
}

class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {}

 protected:
  int64_t below(int64_t limit) { return int64_t(random_() % uint64_t(limit)); }
  int64_t one_of(const List& options) { return options[below(options.size())]; }

  List shuffled(int64_t count) {
    List list(count);
    std::iota(list.begin(), list.end(), 0);
    std::shuffle(list.begin(), list.end(), random_);
    return list;
  }

  // Even, nearly all empty, or with one that outweighs the rest.
  List sizes(int64_t count, int64_t mean) {
    const int64_t style = below(3);
    List list(count);
    for (int64_t& size : list) size = style == 1 && below(600) ? 0 : below(2 * mean + 1);
    if (style == 2 && count) list[below(count)] = 5000 + below(20000);
    return list;
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace onnxopt::check
