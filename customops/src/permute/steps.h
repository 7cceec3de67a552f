// The steps of a call, the same on every device. A `Device` provides:
//
//   kReadsAreFree                            whether the host may read its memory without waiting
//   prefix_sums(items, count, conditions)    a table of count + 1 entries, from 0 on; it is of no
//                                            use unless the conditions hold
//   row_starts(lengths, groups, starts, conditions, &sum)
//                                            RowStarts, and where the sum of all lengths lies
//   copy(copy, conditions)                   writes zeros unless the conditions hold; they do
//                                            where reads are free
//   read(conditions, sums)                   Conditions::read, brought to the host
//   report(request)                          report_fault, for a request in its memory
#pragma once

#include "permute/segments.h"

namespace onnxopt {

template <class Device, class Starts>
ListedSegments list_segments(Device& device, Caller& caller, const Selection& selection,
                             const Starts& starts, const Conditions& conditions) {
  int64_t* sources = new_table(caller, selection.count);
  const SelectedSizes<Starts> sizes{selection, starts, sources};
  return {device.prefix_sums(sizes, selection.count, conditions), sources, selection.count};
}

// Fills in the totals that were not given, and throws for bad data.
template <class Device>
void settle(Device& device, const Request& request, Conditions& conditions) {
  int64_t sums[Conditions::kCount];
  device.read(conditions, sums);
  int64_t* wanted = conditions.wanted;
  wanted[Conditions::kOutputSamples] =
      request.total_samples.value_or(sums[Conditions::kOutputSamples]);
  wanted[Conditions::kOutputRows] = request.total.value_or(sums[Conditions::kOutputRows]);
  const bool met = conditions.met_by(sums);
  if (!met || request.keys == 0) device.report(request);  // without keys, no index has been read
  if (!met) throw BadData("the inputs changed while the op was running");
}

template <class Device>
void run_steps(Device& device, const Request& request, Caller& caller) {
  const Selection selection = select(request);
  const Integers& lengths = request.lengths;
  Conditions conditions;

  SampleStarts sample_starts{nullptr, selection.stride};
  if (request.batch_sizes) {
    sample_starts.table =
        device.prefix_sums(GivenSizes{*request.batch_sizes}, request.keys, conditions);
    conditions.require(Conditions::kInputSamples, sample_starts.table + request.keys,
                       lengths.count);
  }
  const int64_t* input_rows = nullptr;
  const RowStarts row_starts =
      device.row_starts(lengths, selection.groups, sample_starts, conditions, &input_rows);
  conditions.require(Conditions::kInputRows, input_rows, request.values.count);

  const ListedSegments rows = list_segments(device, caller, selection, row_starts, conditions);
  ListedSegments samples{};
  if (request.batch_sizes) {
    samples = list_segments(device, caller, selection, sample_starts, conditions);
    conditions.require(Conditions::kOutputSamples, samples.begins + samples.count,
                       request.total_samples.value_or(0));
  } else {
    conditions.require(Conditions::kOutputSamples, nullptr,
                       checked_product(selection.count, selection.stride));
  }
  conditions.require(Conditions::kOutputRows, rows.begins + rows.count, request.total.value_or(0));

  const bool sizes_known = request.total && (!request.batch_sizes || request.total_samples);
  if (Device::kReadsAreFree || !sizes_known) settle(device, request, conditions);

  const int64_t sample_count = conditions.wanted[Conditions::kOutputSamples];
  const int64_t row_count = conditions.wanted[Conditions::kOutputRows];
  checked_product(sample_count, lengths.width);
  checked_product(row_count, most(request.values.width, request.weights.width));
  const Results results = caller.allocate(sample_count, row_count);

  const auto copy = [&](auto segments, const Rows& input, void* output, int64_t count) {
    const Copy<decltype(segments)> job{segments, input, static_cast<char*>(output),
                                       count * input.width};
    if (job.bytes != 0 && output != nullptr) device.copy(job, conditions);
  };
  const Rows length_rows{lengths.data, lengths.count, lengths.width};
  if (request.batch_sizes) {
    copy(samples, length_rows, results.lengths, sample_count);
  } else {
    copy(EqualSegments{selection, selection.count}, length_rows, results.lengths, sample_count);
  }
  copy(rows, request.values, results.values, row_count);
  copy(rows, request.weights, results.weights, row_count);
}

}  // namespace onnxopt
