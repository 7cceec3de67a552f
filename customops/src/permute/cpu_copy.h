// The CPU's copy of a list of segments, in shares of equal work.
#pragma once

#include <cstring>

#include "common/sizes.h"
#include "permute/request.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define ONNXOPT_SSE2
#endif
#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define ONNXOPT_WIDE_MOVES
#endif

namespace onnxopt::cpu {

constexpr int64_t kSegmentsPerBlock = 64;
constexpr int64_t kMostAhead = 64;  // segments that a prefetch may look ahead

// The output's segments in order, in rows. Short lists spend much of their time on these tables, so
// an Offset is as narrow as the input allows, and only a block's place in the output is stored.
template <class Offset>
struct Listing {
  struct Segment {
    Offset source, size;
  };

  const Segment* segments;  // followed by kMostAhead empty ones
  int64_t count;
  const int64_t* begins;  // of each block, and then the total

  int64_t blocks() const { return divide_up(count, kSegmentsPerBlock); }
  int64_t total() const { return begins[blocks()]; }
};

// memcpy would do this for a huge block, but it sees only one task's share.
inline void copy_around_cache(char* to, const char* from, int64_t bytes) {
  int64_t at = 0;
#ifdef ONNXOPT_SSE2
  at = least(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  std::memcpy(to, from, at);
  for (; at + 64 <= bytes; at += 64) {
    for (int i = 0; i < 4; ++i) {
      const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at) + i);
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at) + i, part);
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

// Moves one vector, at any alignment.
struct Narrow {
  static constexpr int64_t kBytes = 16;
  static void move(char* to, const char* from) { std::memcpy(to, from, kBytes); }
};

#ifdef ONNXOPT_WIDE_MOVES
struct Wide {
  static constexpr int64_t kBytes = 32;
  __attribute__((target("avx2"))) static void move(char* to, const char* from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
};
#endif

// The work of a copy is the bytes of its output, plus a little for each segment. So a huge segment
// is spread over all workers, and so is a long run of empty ones.
template <class Offset>
class Copy {
 public:
  Copy(const Listing<Offset>& listing, const Rows& input, void* output)
      : listing_(listing),
        input_(input),
        output_(static_cast<char*>(output)),
        bytes_(listing.total() * input.width) {}

  int64_t work() const { return bytes_ + listing_.count * kWorkPerSegment; }

  // Does the work from `done` to `until`, with a head that holds most short segments whole.
  void share(int64_t done, int64_t until) const {
    const Cut first = cut(done);
    const int64_t stop = cut(until).at, mean = bytes_ / listing_.count;
    if (mean <= 10) return move_segments<Narrow, 16>(first, stop);
    if (mean <= 20) return move_with_head<32>(first, stop);
    if (mean <= 40) return move_with_head<64>(first, stop);
    if (mean <= 80) return move_with_head<128>(first, stop);
    move_with_head<256>(first, stop);
  }

 private:
  static constexpr int64_t kWorkPerSegment = 16;
  // These are in bytes.
  static constexpr int64_t kLine = 64, kStep = 128, kLongSegment = 4096, kLookahead = 4096;
  // An output this large would only pass through the cache, so it is written around it, where a
  // piece is long enough to pay for the fence.
  static constexpr int64_t kStreamFrom = 12 << 20, kStreamedPiece = 32 << 10;

  // A byte of the output, `into` bytes after the beginning of its segment.
  struct Cut {
    int64_t at, segment, into;
  };

  Cut cut(int64_t done) const {
    if (done >= work()) return {bytes_, listing_.count, 0};
    const int64_t block = first_past(listing_.blocks(), [&](int64_t b) {
      return listing_.begins[b + 1] * input_.width + (b + 1) * kSegmentsPerBlock * kWorkPerSegment >
             done;
    });
    int64_t begin = listing_.begins[block] * input_.width;
    for (int64_t j = block * kSegmentsPerBlock;; ++j) {
      const int64_t end = begin + listing_.segments[j].size * input_.width;
      if (end + (j + 1) * kWorkPerSegment > done) {
        const int64_t at = least(most((done - j * kWorkPerSegment) & -kStep, begin), end);
        return {at, j, at - begin};
      }
      begin = end;
    }
  }

  template <int64_t kHead>
  void move_with_head(const Cut& first, int64_t stop) const {
#ifdef ONNXOPT_WIDE_MOVES
    if (__builtin_cpu_supports("avx2")) return move_wide<kHead>(first, stop);
#endif
    move_segments<Narrow, kHead>(first, stop);
  }

#ifdef ONNXOPT_WIDE_MOVES
  // Only what is inlined here uses AVX2, so no shared function comes to need it.
  template <int64_t kHead>
  __attribute__((target("avx2"), flatten)) void move_wide(const Cut& first, int64_t stop) const {
    move_segments<Wide, kHead>(first, stop);
  }
#endif

  // Moves a fixed number of bytes, and asks for as many of a later segment.
  template <class Vector, int64_t kBytes>
  static void move(char* to, const char* from, uintptr_t later) {
    for (int64_t i = 0; i < kBytes; i += kLine) prefetch(later + i);
    for (int64_t i = 0; i < kBytes; i += Vector::kBytes) Vector::move(to + i, from + i);
  }

  // A call, or a branch on a segment's size, costs more than a short segment does. So the first
  // kHead bytes are moved whatever the size, and any rest in whole steps with aligned stores. The
  // next segments overwrite the excess. Where that would pass the end of the input or of this
  // share, the segment is moved exactly.
  template <class Vector, int64_t kHead>
  void move_segments(const Cut& first, int64_t stop) const {
    constexpr int64_t kExcess = kHead > kStep ? kHead : kStep;
    const char* input = static_cast<const char*>(input_.data);
    char* const output = output_;  // as locals, which the stores cannot alias
    const int64_t width = input_.width;
    const int64_t input_room = input_.count * width - kExcess, output_room = stop - kExcess;
    const int64_t ahead = least(2 + kLookahead / (bytes_ / listing_.count + kLine), kMostAhead);
    const auto* segment = listing_.segments + first.segment;
    for (int64_t at = first.at, into = first.into; at < stop; ++segment, into = 0) {
      for (; into == 0; ++segment) {
        const int64_t from = segment->source * width, bytes = segment->size * width;
        if (bytes >= kLongSegment || at + bytes > output_room || from + bytes > input_room) break;
        const uintptr_t later = uintptr_t(input + segment[ahead].source * width);
        move<Vector, kHead>(output + at, input + from, later);
        prefetch(later + kHead - 1);
        if (bytes > kHead) {
          int64_t i = kHead - uintptr_t(output + at) % Vector::kBytes;
          for (; i < bytes; i += kStep)
            move<Vector, kStep>(output + at + i, input + from + i, later + i + kLine - 1);
        }
        at += bytes;
      }
      const int64_t bytes = least(segment->size * width - into, stop - at);
      move_exactly(output + at, input + segment->source * width + into, bytes);
      at += bytes;
    }
  }

  void move_exactly(char* to, const char* from, int64_t bytes) const {
    if (bytes >= kStreamedPiece && bytes_ >= kStreamFrom) return copy_around_cache(to, from, bytes);
    std::memcpy(to, from, bytes);
  }

  const Listing<Offset> listing_;
  const Rows input_;
  char* const output_;
  const int64_t bytes_;  // of output
};

}  // namespace onnxopt::cpu
