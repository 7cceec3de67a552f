#include "ort/bag.h"

#include <cstring>
#include <string>

#include "bag/cpu.h"

namespace onnxopt {
namespace {

using std::to_string;

// Whether an attribute was read. onnxruntime has one error code for an attribute that is absent
// and one of another type, so only its message tells them apart.
bool found(const ort::Api& api, ort::Status status, const char* if_mistyped) {
  if (!status) return true;
  const bool mistyped = std::strstr(api.GetErrorMessage(status), "match") != nullptr;
  api.ReleaseStatus(status);
  if (mistyped) throw BadData(if_mistyped);
  return false;
}

Mode read_mode(const ort::Api& api, const OrtKernelInfo* info) {
  size_t size = 0;  // with the closing null
  if (!found(api, api.KernelInfoGetAttribute_string(info, "mode", nullptr, &size),
             "mode must be a string")) {
    return Mode::kSum;
  }
  std::string mode(size, '\0');
  check(api, api.KernelInfoGetAttribute_string(info, "mode", mode.data(), &size));
  mode.pop_back();
  if (mode == "sum") return Mode::kSum;
  if (mode == "mean") return Mode::kMean;
  if (mode == "max") return Mode::kMax;
  throw BadData("mode is '" + mode + "', but must be 'sum', 'mean' or 'max'");
}

bool read_strict(const ort::Api& api, const OrtKernelInfo* info) {
  int64_t strict = 1;
  if (!found(api, api.KernelInfoGetAttribute_int64(info, "strict", &strict),
             "strict must be an int")) {
    return true;
  }
  if (strict == 0 || strict == 1) return strict;
  throw BadData("strict is " + to_string(strict) + ", but must be 0 or 1");
}

std::vector<int64_t> read_list(const ort::Api& api, const OrtKernelInfo* info, const char* name) {
  const std::string wanted = std::string(name) + " must be a list of ints that is not empty";
  size_t size = 0;
  if (!found(api, api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size),
             wanted.c_str()) ||
      size == 0) {
    throw BadData(wanted);
  }
  std::vector<int64_t> list(size);
  check(api, api.KernelInfoGetAttributeArray_int64(info, name, list.data(), &size));
  return list;
}

std::string item(const char* name, const std::vector<int64_t>& list, size_t i) {
  return describe(name, Integers{list.data()}, i);
}

// Expects one item for each of the features, from 0 to below `limit`.
void check_features(const char* name, const std::vector<int64_t>& list, size_t features,
                    int64_t limit) {
  if (list.size() != features) {
    throw BadData(std::string(name) + " has " + to_string(list.size()) + " items, but keys has " +
                  to_string(features));
  }
  for (size_t f = 0; f < features; ++f) {
    if (list[f] < 0 || list[f] >= limit)
      throw BadData(item(name, list, f) + ", but must be from 0 to " + to_string(limit - 1));
  }
}

// What all the features of a call have in common. The indices come at `position`, and the offsets
// and the weights after them.
Bags read_bags(const OrtCall& call, int position) {
  const Tensor indices = call.input(position).value(), offsets = call.input(position + 1).value();
  const std::optional<Tensor> weights = call.input(position + 2);
  expect(indices.shape.size() == 1, "indices", indices, "1-D");
  expect(offsets.shape.size() == 1 && offsets.shape[0] > 0, "offsets", offsets,
         "1-D and not empty");
  Bags bags;
  bags.indices = as_integers(indices);
  bags.offsets = as_integers(offsets);
  bags.count = bags.offsets.count - 1;
  if (weights) {
    expect(weights->shape == indices.shape, "weights", *weights, "1-D and as long as indices");
    bags.weights = weights->data;
  }
  return bags;
}

Table read_table(const OrtCall& call, int number, int bits) {
  const auto name = [&] { return "table " + to_string(number); };
  const std::optional<Tensor> table = call.input(kFirstTable + number);
  if (!table) throw BadData(name() + " is missing");
  if (table->dtype != (bits == 32 ? ort::kFloat : bits == 16 ? ort::kFloat16 : ort::kUint8)) {
    const char* dtype = bits == 32 ? "float" : bits == 16 ? "float16" : "uint8";
    throw BadData(name() + " must be " + dtype + ", since it has " + to_string(bits) + " bits");
  }
  if (table->shape.size() != 2 || table->shape[1] < header_bytes(bits)) {
    expect(false, name().c_str(), *table,
           bits > 8 ? "2-D" : "2-D, with 4 bytes of scale and bias in each row");
  }
  const int64_t items = table->shape[1] - header_bytes(bits);
  return {table->data, table->shape[0], checked_product(items, bits == 4 ? 2 : 1), bits};
}

// Makes the output, gives each feature its columns there, and pools.
void pool(OrtCall& call, Batch& batch, [[maybe_unused]] bool on_cuda) {
  const int item_size = batch.features[0].half ? 2 : 4;
  int64_t width = 0;
  for (const Bags& bags : batch.features) width = add(width, bags.table.width);
  checked_product(checked_product(batch.size(), width), item_size);
  char* output = static_cast<char*>(call.output(0, {batch.size(), width}));
  if (batch.size() == 0) return;
  for (Bags& bags : batch.features) {
    bags.output = output;
    bags.stride = width;
    output += bags.table.width * item_size;
  }
#ifdef ONNXOPT_CUDA_TARGETS
  if (on_cuda) return pool_on_cuda(batch, call);
#endif
  pool_on_cpu(batch, call, best_cpu_variant());
}

}  // namespace

BagOptions read_bag_options(const ort::Api& api, const OrtKernelInfo* info) {
  return {read_mode(api, info), read_strict(api, info)};
}

BatchOptions read_batch_options(const ort::Api& api, const OrtKernelInfo* info) {
  BatchOptions options;
  constexpr const char* kWanted = "key_count must be an int of at least 1";
  found(api, api.KernelInfoGetAttribute_int64(info, "key_count", &options.key_count), kWanted);
  if (options.key_count < 1) throw BadData(kWanted);
  options.keys = read_list(api, info, "keys");
  options.tables = read_list(api, info, "tables");
  options.modes = read_list(api, info, "modes");
  options.bits = read_list(api, info, "bits");
  const size_t features = options.keys.size();
  check_features("keys", options.keys, features, options.key_count);
  check_features("tables", options.tables, features, options.bits.size());
  check_features("modes", options.modes, features, int(Mode::kMax) + 1);
  for (size_t t = 0; t < options.bits.size(); ++t) {
    if (const int64_t bits = options.bits[t]; bits != 32 && bits != 16 && bits != 8 && bits != 4)
      throw BadData(item("bits", options.bits, t) + ", but must be 32, 16, 8 or 4");
  }
  size_t inputs = 0;
  check(api, api.KernelInfo_GetInputCount(info, &inputs));
  if (inputs != kFirstTable + options.bits.size()) {
    throw BadData("bits has " + to_string(options.bits.size()) + " items, but there are " +
                  to_string(most(int64_t(inputs) - kFirstTable, 0)) + " tables");
  }
  return options;
}

void compute_bags(const Placement& placement, BagOptions options, OrtKernelContext* context) {
  OrtCall call(placement, context);
  const Tensor table = call.input(0).value();
  expect(table.shape.size() == 2, "table", table, "2-D");
  Bags bags = read_bags(call, 1);
  if (options.mode != Mode::kSum && call.input(3)) throw BadData("weights need mode 'sum'");
  bags.mode = options.mode;
  bags.strict = options.strict;
  bags.half = table.dtype == ort::kFloat16;
  bags.table = {table.data, table.shape[0], table.shape[1], bags.half ? 16 : 32};
  Batch batch{{bags}};
  pool(call, batch, placement.on_cuda);
}

void compute_batch(const Placement& placement, const BatchOptions& options,
                   OrtKernelContext* context) {
  OrtCall call(placement, context);
  Bags common = read_bags(call, 0);
  if (common.count % options.key_count != 0) {
    throw BadData("offsets describe " + to_string(common.count) + " bags, which " +
                  to_string(options.key_count) + " keys cannot share equally");
  }
  common.count /= options.key_count;
  std::vector<Table> tables(options.bits.size());
  for (size_t t = 0; t < tables.size(); ++t) tables[t] = read_table(call, t, options.bits[t]);
  Batch batch{std::vector<Bags>(options.keys.size(), common), true};
  for (size_t f = 0; f < batch.features.size(); ++f) {
    Bags& bags = batch.features[f];
    bags.mode = Mode(options.modes[f]);
    if (bags.mode != Mode::kSum && call.input(2))
      throw BadData("weights need mode 'sum', but " + item("modes", options.modes, f));
    bags.table = tables[options.tables[f]];
    bags.first = options.keys[f] * bags.count;
  }
  pool(call, batch, placement.on_cuda);
}

}  // namespace onnxopt
