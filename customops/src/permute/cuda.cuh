// JaggedPermute and KeyedJaggedIndexSelect on the GPU: a plan in one or two launches, and then one
// launch that moves lengths, values and weights.
#pragma once

#include <cstdio>
#include <numeric>
#include <vector>

#include "common/cuda_device.cuh"
#include "permute/cuda_copy.cuh"
#include "permute/cuda_plan.cuh"

namespace onnxopt {

// The segments that the plan lists. Without `sources`, they are all of one size.
struct PlannedSegments {
  Sums begins;
  const int64_t* sources;
  Selection selection;
  int64_t count;

  ONNXOPT_SHARED int64_t begin(int64_t j) const {
    return sources ? begins[j] : j * selection.stride;
  }
  ONNXOPT_SHARED int64_t source(int64_t j) const {
    return sources ? sources[j] : selection.group(j) * selection.stride;
  }
};

// One of the outputs, and the blocks that write it.
struct Move {
  Rows input;
  char* output;
  int64_t bytes, per_block, blocks;
};

struct Reordering {
  enum { kLengths, kValues, kWeights, kMoves };

  Plan plan;
  Totals wanted;  // of the output
  Move moves[kMoves];
  bool within_keys;

  ONNXOPT_SHARED Copy<PlannedSegments> copy(int which, const StageSums& output) const {
    const bool in_rows = which != kLengths;
    return {
        {in_rows ? output.rows : output.samples, in_rows ? plan.row_sources : plan.sample_sources,
         plan.selection, plan.selection.count},
        moves[which].input,
        moves[which].output,
        moves[which].bytes};
  }
};

// The host is not waiting, so no error can be raised. Lengths of -1 make a strict op that reads
// them fail, and tell a caller who sees them. The line that is printed is for everyone else.
__device__ inline void refuse(const Reordering& job, Totals found) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int which = 0; which < Reordering::kMoves; ++which) {
    for (int64_t i = thread; i < job.moves[which].bytes; i += int64_t{gridDim.x} * kThreads)
      job.moves[which].output[i] = char(which == Reordering::kLengths ? -1 : 0);
  }
  const Plan& plan = job.plan;
  const Totals input = totals(join_stage(plan.input));
  if (thread != 0) return;
  const char* fault = plan.has_batch_sizes() && input.samples != plan.input_sizes.samples
                          ? "batch_sizes are negative or do not sum to the number of lengths"
                      : !plan.agree(input, plan.input_sizes)
                          ? "lengths are negative or do not sum to the number of values"
                      : found.rows == kBad ? "an index is out of range, or the output overflows"
                      : found.rows != job.wanted.rows ? "total is wrong"
                                                      : "total_samples is wrong";
  printf("onnxopt: %s: %s, so its lengths are -1 and its values 0\n",
         job.within_keys ? "KeyedJaggedIndexSelect" : "JaggedPermute", fault);
}

static __global__ void __launch_bounds__(kThreads, 4) move_outputs(const Reordering job) {
  const StageSums output = join_stage(job.plan.output);
  if (!job.plan.agree(totals(output), job.wanted)) return refuse(job, totals(output));
  int which = 0;
  int64_t block = blockIdx.x;
  while (which < Reordering::kMoves && block >= job.moves[which].blocks)
    block -= job.moves[which++].blocks;
  if (which == Reordering::kMoves) return;

  __shared__ Window window;
  const Copy<PlannedSegments> copy = job.copy(which, output);
  const int64_t per_block = job.moves[which].per_block;
  const int64_t done = block * per_block, until = least(done + per_block, copy.work());
  const uintptr_t cuts = reinterpret_cast<uintptr_t>(copy.input.data) |
                         reinterpret_cast<uintptr_t>(copy.output) | copy.input.width;
  cuts % 8 == 0   ? copy_tile<uint64_t>(copy, done, until, window)
  : cuts % 4 == 0 ? copy_tile<uint32_t>(copy, done, until, window)
  : cuts % 2 == 0 ? copy_tile<uint16_t>(copy, done, until, window)
                  : copy_tile<uint8_t>(copy, done, until, window);
}

class CudaReorder : protected CudaDevice {
 public:
  explicit CudaReorder(Caller& caller) : CudaDevice(caller), caller_(caller) {}

  void run(const Request& request) {
    const Reordering job = prepare(request);
    int64_t blocks = 0;
    for (const Move& move : job.moves) blocks += move.blocks;
    launch(move_outputs, most(blocks, 1), stream(), job);  // even no output may hide a fault
  }

 protected:
  // Queues the plan, and allocates the outputs.
  Reordering prepare(const Request& request) {
    const Plan plan = queue_plan(request);
    const Selection& selection = plan.selection;
    const std::optional<int64_t> samples = request.batch_sizes
                                               ? request.total_samples
                                               : checked_product(selection.count, selection.stride);
    const Totals wanted = request.total && samples ? Totals{*request.total, *samples}
                                                   : wait_for_totals(request, plan, samples);
    const Rows lengths{request.lengths.data, request.lengths.count, request.lengths.width};
    checked_product(wanted.samples, lengths.width);
    checked_product(wanted.rows, most(request.values.width, request.weights.width));
    const Results results = caller_.allocate(wanted.samples, wanted.rows);
    const auto move = [&](const Rows& input, void* output, int64_t count) {
      const int64_t bytes = output ? count * input.width : 0;
      const int64_t work = bytes + selection.count * Copy<PlannedSegments>::kWorkPerSegment;
      const int64_t per_block = share(work, kBytesPerRound, 16);
      return Move{input, static_cast<char*>(output), bytes, per_block,
                  bytes ? divide_up(work, per_block) : 0};
    };
    return {plan,
            wanted,
            {move(lengths, results.lengths, wanted.samples),
             move(request.values, results.values, wanted.rows),
             move(request.weights, results.weights, wanted.rows)},
            request.within_keys};
  }

 private:
  Plan queue_plan(const Request& request) {
    Plan plan{select(request),
              request.lengths,
              request.batch_sizes.value_or(Integers{}),
              {},
              {},
              {request.values.count, request.lengths.count},
              nullptr,
              nullptr};
    const int64_t segments = plan.selection.count;
    plan.input = new_stage(request, request.lengths.count, request.keys);
    plan.output = new_stage(request, segments, segments);
    plan.row_sources = new_table(caller_, segments);
    if (request.batch_sizes) plan.sample_sources = new_table(caller_, segments);
    if (plan.input.rows.parts == 1 && plan.input.samples.parts <= 1 &&
        plan.output.rows.parts == 1) {
      launch(scan_both, 1, stream(), plan);
    } else {
      launch(scan_input, plan.input.parts(), stream(), plan);
      launch(scan_output, plan.output.parts(), stream(), plan);
    }
    return plan;
  }

  // The totals of both scans lie together, so that one transfer brings them to the host.
  Stage new_stage(const Request& request, int64_t row_items, int64_t sample_items) {
    Stage stage{new_scan(caller_, row_items),
                request.batch_sizes ? new_scan(caller_, sample_items) : Scan{}};
    stage.rows.totals = new_table(caller_, stage.parts());
    stage.samples.totals = stage.rows.totals + stage.rows.parts;
    return stage;
  }

  // Throws for bad data.
  Totals wait_for_totals(Request request, const Plan& plan, std::optional<int64_t> samples) {
    if (capturing()) {
      throw BadData(
          "a CUDA graph can be captured only with the input total, and with "
          "total_samples where there are batch_sizes");
    }
    std::vector<int64_t> parts(plan.output.parts());
    download(parts.data(), plan.output.rows.totals, parts.size() * sizeof(int64_t));
    const auto middle = parts.begin() + plan.output.rows.parts;
    const Totals found{std::accumulate(parts.begin(), middle, int64_t{0}, add),
                       std::accumulate(middle, parts.end(), int64_t{0}, add)};
    const Totals wanted{request.total.value_or(found.rows), samples.value_or(found.samples)};
    const bool sound = plan.agree(found, wanted);
    if (!sound || request.keys == 0) {  // without keys, no index has been read
      const auto indices = bring(request.indices), lengths = bring(request.lengths);
      const auto batch_sizes =
          request.batch_sizes ? bring(*request.batch_sizes) : std::vector<int64_t>();
      check_data(request);
    }
    if (!sound) throw BadData(kInputsChanged);
    return wanted;
  }

  Caller& caller_;
};

}  // namespace onnxopt
