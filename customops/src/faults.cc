// Names what is wrong with a request. The kernels only notice that something is.
#include <string>
#include <vector>

#include "bag.h"
#include "segments.h"

namespace onnxopt {
namespace {

using std::to_string;

std::string item(const char* name, const Integers& array, int64_t i) {
  return std::string(name) + "[" + to_string(i) + "] is " + to_string(array[i]);
}

void check_sum(const char* name, const Integers& sizes, int64_t wanted, const char* of) {
  int64_t sum = 0;
  for (int64_t i = 0; i < sizes.count; ++i) {
    if (sizes[i] < 0) throw BadData(item(name, sizes, i) + ", which is negative");
    sum = add(sum, sizes[i]);
  }
  if (sum == kBad) throw BadData(std::string("the sum of ") + name + " overflows int64");
  if (sum != wanted) {
    throw BadData(std::string(name) + " sum to " + to_string(sum) + ", but there are " +
                  to_string(wanted) + " " + of);
  }
}

void check_total(const char* name, std::optional<int64_t> given, int64_t found, const char* of) {
  if (found == kBad) throw BadData(std::string("the number of output ") + of + " overflows int64");
  if (given && *given != found) {
    throw BadData(std::string(name) + " is " + to_string(*given) + ", but the output has " +
                  to_string(found) + " " + of);
  }
}

void check_offsets(const Integers& offsets, int64_t indices) {
  for (int64_t b = 0; b < offsets.count; ++b) {
    if (offsets[b] < 0 || offsets[b] > indices) {
      throw BadData(item("offsets", offsets, b) + ", out of range for " + to_string(indices) +
                    " indices");
    }
    if (b > 0 && offsets[b] < offsets[b - 1]) {
      throw BadData(item("offsets", offsets, b) + ", but " + item("offsets", offsets, b - 1));
    }
  }
}

}  // namespace

void report_fault(const Request& request) {
  const Selection selection = select(request);
  for (int64_t i = 0; i < request.indices.count; ++i) {
    if (request.indices[i] < 0 || request.indices[i] >= selection.choices) {
      throw BadData(item(request.indices_name(), request.indices, i) + ", out of range for " +
                    to_string(selection.choices) + (request.within_keys ? " samples" : " keys"));
    }
  }
  if (request.batch_sizes) {
    check_sum("batch_sizes", *request.batch_sizes, request.lengths.count, "lengths");
  }
  check_sum("lengths", request.lengths, request.values.count, "values");

  std::vector<int64_t> samples(selection.groups), rows(selection.groups);
  for (int64_t group = 0, at = 0; group < selection.groups; ++group) {
    samples[group] = request.batch_sizes ? (*request.batch_sizes)[group] : selection.stride;
    for (int64_t end = at + samples[group]; at < end; ++at) rows[group] += request.lengths[at];
  }
  const auto total = [&](const std::vector<int64_t>& sizes) {
    int64_t sum = 0;
    for (int64_t j = 0; j < selection.count; ++j) sum = add(sum, sizes[selection.group(j)]);
    return sum;
  };
  check_total("total_samples", request.total_samples, total(samples), "lengths");
  check_total("total", request.total, total(rows), "values");
}

void report_fault(const Bags& bags) {
  if (bags.strict && bags.count() > 0) check_offsets(bags.offsets, bags.indices.count);
  for (int64_t b = 0; b < bags.count(); ++b) {
    const Span bag = bags.span(b);
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (!bags.has(bags.row(i))) {
        throw BadData(item("indices", bags.indices, i) + ", out of range for " +
                      to_string(bags.rows) + " rows");
      }
    }
  }
}

int64_t checked_product(int64_t a, int64_t b) {
  if (a != 0 && b >= kBad / a) {
    throw BadData("a size of " + to_string(a) + " x " + to_string(b) + " overflows int64");
  }
  return a * b;
}

}  // namespace onnxopt
