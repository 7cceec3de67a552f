// Two simpler ways to share out the copy. They use our prefix sums, and move a word at a time.
#pragma once

#include "permute/cuda.cuh"

namespace onnxopt::check {

constexpr int kThreadsPerSegment = 64;

template <class Word>
__global__ void fixed_threads_per_segment(const Copy<PlannedSegments> copy) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                j = thread / kThreadsPerSegment;
  if (j >= copy.segments.count) return;
  const char* input = static_cast<const char*>(copy.input.data);
  const int64_t end = copy.begin(j + 1), shift = copy.shift(j);
  int64_t at = copy.begin(j) + thread % kThreadsPerSegment * sizeof(Word);
  for (; at < end; at += kThreadsPerSegment * sizeof(Word)) {
    *reinterpret_cast<Word*>(copy.output + at) =
        *reinterpret_cast<const Word*>(input + (at + shift));
  }
}

template <class Word>
__global__ void search_per_element(const Copy<PlannedSegments> copy) {
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * sizeof(Word);
  if (at >= copy.bytes) return;
  int64_t j = 0;
  for (int64_t high = copy.segments.count - 1; j < high;) {
    const int64_t middle = (j + high) / 2;
    copy.begin(middle + 1) > at ? high = middle : j = middle + 1;
  }
  const char* input = static_cast<const char*>(copy.input.data);
  *reinterpret_cast<Word*>(copy.output + at) =
      *reinterpret_cast<const Word*>(input + (at + copy.shift(j)));
}

// For sound data whose rows have 4 or 8 bytes.
template <bool kPerElement>
class Baseline : CudaReorder {
 public:
  static void run(const Request& request, Caller& caller) { Baseline(caller).reorder(request); }

 private:
  using CudaReorder::CudaReorder;

  void reorder(const Request& request) {
    const Reordering job = prepare(request);
    const StageSums output{stored(job.plan.output.rows), stored(job.plan.output.samples)};
    for (int which = 0; which < Reordering::kMoves; ++which) {
      const Copy<PlannedSegments> copy = job.copy(which, output);
      if (copy.bytes) copy.input.width == 8 ? move<uint64_t>(copy) : move<uint32_t>(copy);
    }
  }

  // Their blocks are too many and too brief for each to join the parts.
  Sums stored(const Scan& scan) {
    if (scan.parts > 1) launch(store_sums, scan.parts, stream(), scan);
    return {scan.table, nullptr, 62, 0};
  }

  template <class Word>
  void move(const Copy<PlannedSegments>& copy) {
    const int64_t threads =
        kPerElement ? copy.bytes / sizeof(Word) : copy.segments.count * kThreadsPerSegment;
    const auto kernel = kPerElement ? search_per_element<Word> : fixed_threads_per_segment<Word>;
    launch(kernel, divide_up(threads, kThreads), stream(), copy);
  }
};

}  // namespace onnxopt::check
