// Names what is wrong with a request. The kernels only notice that something is.
#include <string>
#include <vector>

#include "permute/segments.h"

namespace onnxopt {
namespace {

using std::to_string;

void check_sum(const char* name, const Integers& sizes, int64_t wanted, const char* of) {
  int64_t sum = 0;
  for (int64_t i = 0; i < sizes.count; ++i) {
    if (sizes[i] < 0) throw BadData(describe(name, sizes, i) + ", which is negative");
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

}  // namespace

void check_data(const Request& request) {
  const Selection selection = select(request);
  for (int64_t i = 0; i < request.indices.count; ++i) {
    if (request.indices[i] < 0 || request.indices[i] >= selection.choices) {
      throw BadData(describe(request.indices_name(), request.indices, i) + ", out of range for " +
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

}  // namespace onnxopt
