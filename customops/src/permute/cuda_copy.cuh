// The balanced copy on the GPU.
//
// Each block finds the two ends of its tile with a search in which all its threads take part. It
// then holds the tile's segments in shared memory, a window at a time, and its threads write
// neighbouring 16-byte vectors. `Word` is the widest type that no segment boundary cuts.
#pragma once

#include "common/cuda_launch.cuh"
#include "permute/segments.h"

namespace onnxopt {

constexpr int kVectorsInFlight = 4;  // loaded by each thread before it stores any
constexpr int64_t kBytesPerRound = kThreads * kVectorsInFlight * kVectorBytes;
constexpr int kWindowSegments = 512;

// A copy is shared out by its work: the bytes of output, plus a little for each segment. So a huge
// segment is spread over all workers, and so is a long run of empty ones. Output rows
// segments.begin(j) to segments.begin(j + 1) come from input row segments.source(j) on.
template <class Segments>
struct Copy {
  static constexpr int64_t kWorkPerSegment = 16;

  Segments segments;
  Rows input;
  char* output;
  int64_t bytes;  // of output

  ONNXOPT_SHARED int64_t work() const { return bytes + segments.count * kWorkPerSegment; }
  // In bytes of output.
  ONNXOPT_SHARED int64_t begin(int64_t j) const { return segments.begin(j) * input.width; }
  // Add it to a position in the segment's output to get the position in the input.
  ONNXOPT_SHARED int64_t shift(int64_t j) const {
    return (segments.source(j) - segments.begin(j)) * input.width;
  }
  ONNXOPT_SHARED int64_t work_before(int64_t j) const { return begin(j) + j * kWorkPerSegment; }
  // The byte at which `done` work is cut off. j is the last segment with work_before(j) <= done.
  ONNXOPT_SHARED int64_t cut(int64_t j, int64_t done) const {
    if (j == segments.count) return bytes;
    const int64_t round = (done - j * kWorkPerSegment) & ~int64_t{127};
    return least(most(round, begin(j)), begin(j + 1));
  }
};

struct Window {
  int64_t ends[kWindowSegments], shifts[kWindowSegments];
};

// Reads what belongs at rising positions of the output.
template <class Word>
class Reader {
 public:
  __device__ Reader(const Window& window, int count, const char* input)
      : window_(window), input_(input), last_(count - 1) {}

  __device__ Word word(int64_t at) {
    seek(at);
    return *reinterpret_cast<const Word*>(source(at));
  }

  __device__ uint4 vector(int64_t at) {
    seek(at);
    const bool whole = at + kVectorBytes <= end_;
    if (whole && reinterpret_cast<uintptr_t>(source(at)) % kVectorBytes == 0) {
      return *reinterpret_cast<const uint4*>(source(at));
    }
    Word words[kVectorBytes / sizeof(Word)];
#pragma unroll
    for (unsigned i = 0; i < kVectorBytes / sizeof(Word); ++i)
      words[i] = word(at + i * sizeof(Word));
    uint4 vector;
    memcpy(&vector, words, kVectorBytes);
    return vector;
  }

 private:
  __device__ const char* source(int64_t at) const { return input_ + (at + shift_); }

  // Inside a long segment this is one comparison.
  __device__ void seek(int64_t at) {
    if (at < end_) return;
    if (window_.ends[++segment_] <= at) {
      for (int high = last_; segment_ < high;) {
        const int middle = (segment_ + high) / 2;
        window_.ends[middle] > at ? high = middle : segment_ = middle + 1;
      }
    }
    end_ = window_.ends[segment_];
    shift_ = window_.shifts[segment_];
  }

  const Window& window_;
  const char* input_;
  int last_, segment_ = -1;
  int64_t end_ = 0, shift_ = 0;
};

// Bytes `from` to `to` of the output, all of which lie in the window.
template <class Word>
__device__ void copy_span(Reader<Word> reader, char* output, int64_t from, int64_t to) {
  const auto past = [&](int64_t at, int alignment) {
    return int64_t((reinterpret_cast<uintptr_t>(output) + at) % alignment);
  };
  const int64_t first = least(from + (kVectorBytes - past(from, kVectorBytes)) % kVectorBytes, to);
  const int64_t last = most(to - past(to, kVectorBytes), first);
  const int64_t offset = threadIdx.x * sizeof(Word);
  if (from + offset < first)
    *reinterpret_cast<Word*>(output + from + offset) = reader.word(from + offset);

  // Warps start on whole cache lines.
  const int64_t start = first - past(first, 128) + threadIdx.x * kVectorBytes;
  for (int64_t round = start; round < last; round += kBytesPerRound) {
    uint4 held[kVectorsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int64_t at = round + i * kThreads * kVectorBytes;
      if (at >= first && at < last) held[i] = reader.vector(at);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int64_t at = round + i * kThreads * kVectorBytes;
      if (at >= first && at < last) *reinterpret_cast<uint4*>(output + at) = held[i];
    }
  }
  if (last + offset < to)
    *reinterpret_cast<Word*>(output + last + offset) = reader.word(last + offset);
}

// The last segment with work_before(j) <= work. Each step narrows it down by the block's size.
template <class Segments>
__device__ int64_t find_segment(const Copy<Segments>& copy, int64_t work) {
  int64_t low = 0, high = copy.segments.count;
  while (low < high) {
    const int64_t step = divide_up(high - low, kThreads), probe = low + (threadIdx.x + 1) * step;
    low += step * __syncthreads_count(probe <= high && copy.work_before(probe) <= work);
    high = least(high, low + step - 1);
  }
  return low;
}

// One block's share of a copy: the work from `done` to `until`.
template <class Word, class Segments>
__device__ void copy_tile(const Copy<Segments>& copy, int64_t done, int64_t until, Window& window) {
  const int64_t first = find_segment(copy, done), last = find_segment(copy, until);
  const int64_t stop = copy.cut(last, until), end = least(last + 1, copy.segments.count);
  for (int64_t j = first, at = copy.cut(first, done); at < stop; j += kWindowSegments) {
    const int count = int(least(kWindowSegments, end - j));
    if (j != first) __syncthreads();  // the last window may still be in use
    for (int i = threadIdx.x; i < count; i += kThreads) {
      window.ends[i] = copy.begin(j + i + 1);
      window.shifts[i] = copy.shift(j + i);
    }
    __syncthreads();
    const int64_t to = least(stop, window.ends[count - 1]);
    const Reader<Word> reader(window, count, static_cast<const char*>(copy.input.data));
    copy_span(reader, copy.output, at, to);
    at = to;
  }
}

}  // namespace onnxopt
