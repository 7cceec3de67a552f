// Names what is wrong with a call that pools bags. The kernels only notice that something is.
#include <string>

#include "bag/bags.h"

namespace onnxopt {
namespace {

using std::to_string;

void check_offsets(const Bags& bags, const std::string& where) {
  const Integers& offsets = bags.offsets;
  for (int64_t b = bags.first; b <= bags.first + bags.count; ++b) {
    if (offsets[b] < 0 || offsets[b] > bags.indices.count) {
      throw BadData(where + describe("offsets", offsets, b) + ", out of range for " +
                    to_string(bags.indices.count) + " indices");
    }
    if (b > bags.first && offsets[b] < offsets[b - 1]) {
      throw BadData(where + describe("offsets", offsets, b) + ", but " +
                    describe("offsets", offsets, b - 1));
    }
  }
}

void check_indices(const Bags& bags, const std::string& where) {
  for (int64_t b = 0; b < bags.count; ++b) {
    const Span bag = bags.span(b);
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (!bags.has(bags.row(i))) {
        throw BadData(where + describe("indices", bags.indices, i) + ", out of range for " +
                      to_string(bags.table.rows) + " rows");
      }
    }
  }
}

}  // namespace

void check_data(const Batch& batch) {
  if (batch.size() == 0) return;
  const auto place = [&](const char* kind, int64_t number) {
    return batch.keyed ? kind + to_string(number) + ": " : "";
  };
  for (const Bags& bags : batch.features) {
    if (bags.strict) check_offsets(bags, place("key ", bags.first / bags.count));
  }
  for (size_t f = 0; f < batch.features.size(); ++f)
    check_indices(batch.features[f], place("feature ", f));
}

}  // namespace onnxopt
