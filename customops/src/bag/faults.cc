// Names what is wrong with a call of EmbeddingBag. The kernels only notice that something is.
#include <string>

#include "bag/bags.h"

namespace onnxopt {
namespace {

using std::to_string;

void check_offsets(const Integers& offsets, int64_t indices) {
  for (int64_t b = 0; b < offsets.count; ++b) {
    if (offsets[b] < 0 || offsets[b] > indices) {
      throw BadData(describe("offsets", offsets, b) + ", out of range for " + to_string(indices) +
                    " indices");
    }
    if (b > 0 && offsets[b] < offsets[b - 1]) {
      throw BadData(describe("offsets", offsets, b) + ", but " +
                    describe("offsets", offsets, b - 1));
    }
  }
}

}  // namespace

void report_fault(const Bags& bags) {
  if (bags.strict && bags.count() > 0) check_offsets(bags.offsets, bags.indices.count);
  for (int64_t b = 0; b < bags.count(); ++b) {
    const Span bag = bags.span(b);
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (!bags.has(bags.row(i))) {
        throw BadData(describe("indices", bags.indices, i) + ", out of range for " +
                      to_string(bags.rows) + " rows");
      }
    }
  }
}

}  // namespace onnxopt
