// The prefix sums that say where each output segment begins and where it comes from.
//
// There are two stages: the sums over the input, and then those over the output. Each is one
// launch, whose first blocks scan rows and whose others scan samples.
#pragma once

#include "common/cuda_scan.cuh"
#include "permute/segments.h"

namespace onnxopt {

// Samples are scanned only where there are batch sizes.
struct Stage {
  Scan rows, samples;

  ONNXOPT_SHARED int parts() const { return rows.parts + samples.parts; }
};

// What a stage found, as one block sees it.
struct StageSums {
  Sums rows, samples;
};

// The sizes of the input or of the output.
struct Totals {
  int64_t rows, samples;
};

struct Plan {
  Selection selection;
  Integers lengths, batch_sizes;
  Stage input, output;
  Totals input_sizes;  // as its shapes give them
  int64_t *row_sources, *sample_sources;

  ONNXOPT_SHARED bool has_batch_sizes() const { return input.samples.parts != 0; }
  ONNXOPT_SHARED bool agree(Totals found, Totals wanted) const {
    return found.rows == wanted.rows && found.rows != kBad &&
           (!has_batch_sizes() || (found.samples == wanted.samples && found.samples != kBad));
  }
};

// All threads of a block call it, and a second call overwrites the result of the first.
__device__ inline StageSums join_stage(const Stage& stage) {
  __shared__ int64_t bases[2][kThreads];
  return {join_parts(stage.rows, bases[0]), join_parts(stage.samples, bases[1])};
}

__device__ inline Totals totals(const StageSums& sums) {
  return {sums.rows.total, sums.samples.total};
}

// Where each group starts in `values`, or else in `lengths`.
struct GroupStarts {
  StageSums input;
  int64_t stride;
  bool in_rows;

  __device__ int64_t operator()(int64_t group) const {
    const int64_t sample = input.samples.table ? input.samples[group] : group * stride;
    return in_rows ? input.rows[sample] : sample;
  }
};

// The items of a prefix sum: sizes as the user gave them...
struct InputSizes {
  Integers sizes;

  __device__ int64_t operator()(int64_t i) const { return sizes[i] < 0 ? kBad : sizes[i]; }
};

// ...or those of the output segments, whose sources are noted on the way.
struct SelectedSizes {
  Selection selection;
  GroupStarts starts;
  int64_t* sources;

  __device__ int64_t operator()(int64_t segment) const {
    const int64_t group = selection.group(segment);
    if (group < 0) return kBad;
    const int64_t start = starts(group), end = starts(group + 1);
    sources[segment] = start;
    return end - start;
  }
};

__device__ inline void scan_input_part(const Plan& plan, int part) {
  const int row_parts = plan.input.rows.parts;
  const bool in_rows = part < row_parts;
  scan_part(InputSizes{in_rows ? plan.lengths : plan.batch_sizes},
            in_rows ? plan.input.rows : plan.input.samples, in_rows ? part : part - row_parts);
}

// A bad input makes the output's totals kBad, so the copy need only look at those.
__device__ inline void scan_output_part(const Plan& plan, int part) {
  const StageSums input = join_stage(plan.input);
  const int row_parts = plan.output.rows.parts;
  const bool in_rows = part < row_parts;
  const SelectedSizes sizes{plan.selection,
                            {input, plan.selection.stride, in_rows},
                            in_rows ? plan.row_sources : plan.sample_sources};
  scan_part(sizes, in_rows ? plan.output.rows : plan.output.samples,
            in_rows ? part : part - row_parts, plan.agree(totals(input), plan.input_sizes));
}

static __global__ void __launch_bounds__(kThreads) scan_input(const Plan plan) {
  scan_input_part(plan, blockIdx.x);
}

static __global__ void __launch_bounds__(kThreads) scan_output(const Plan plan) {
  scan_output_part(plan, blockIdx.x);
}

// Both stages in one block, for a call too small to share out.
static __global__ void __launch_bounds__(kThreads) scan_both(const Plan plan) {
  for (int part = 0; part < plan.input.parts(); ++part) scan_input_part(plan, part);
  __syncthreads();
  for (int part = 0; part < plan.output.parts(); ++part) scan_output_part(plan, part);
}

}  // namespace onnxopt
