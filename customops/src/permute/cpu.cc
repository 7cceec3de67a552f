// The CPU's primitives for permute/steps.h, on the caller's thread pool.
#include <cstring>
#include <type_traits>
#include <vector>

#include "permute/steps.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define ONNXOPT_SSE2
#endif

namespace onnxopt {
namespace {

constexpr int64_t kItemsPerTask = 1 << 15;
constexpr int64_t kWorkPerTask = 1 << 18;
// An output this large would only pass through the cache, so it is written around it.
constexpr int64_t kStreamFrom = 12 << 20;
constexpr int64_t kLongSegment = 4096;  // bytes
constexpr int64_t kLookahead = 24;      // segments

// Sums at most kItemsPerTask lengths, in a form that compilers vectorize.
template <class Integer>
int64_t sum_of(const Integer* lengths, int64_t count) {
  using Unsigned = std::make_unsigned_t<Integer>;
  uint64_t sum = 0;
  Unsigned bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += Unsigned(lengths[i]);
    bits |= Unsigned(lengths[i]);
  }
  if (Integer(bits) < 0) return kBad;
  if (bits <= uint64_t(kBad) / kItemsPerTask) return sum;
  int64_t careful = 0;
  for (int64_t i = 0; i < count; ++i) careful = add(careful, lengths[i]);
  return careful;
}

// memcpy would do this for a huge block, but it sees only one task's share.
void copy_around_cache(char* to, const char* from, int64_t bytes) {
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

// One task's share. A segment of up to kShort bytes is copied as kShort bytes, which takes no call
// and no branch on its size; the next segments overwrite the excess.
template <int64_t kShort, class Segments>
void copy_share(const Copy<Segments> copy, int64_t done, int64_t until) {
  const auto segment_at = [&](int64_t work) {
    return first_past(copy.segments.count,
                      [&](int64_t j) { return copy.work_before(j + 1) > work; });
  };
  const char* input = static_cast<const char*>(copy.input.data);
  const int64_t input_bytes = copy.input.count * copy.input.width;
  const int64_t stop = copy.cut(segment_at(until), until);
  int64_t j = segment_at(done);
  for (int64_t at = copy.cut(j, done); at < stop; ++j) {
    if (j + kLookahead < copy.segments.count) {
      const int64_t next = copy.segments.source(j + kLookahead) * copy.input.width;
      prefetch(uintptr_t(input + next));
      if (kShort > 16) prefetch(uintptr_t(input + least(next + kShort - 1, input_bytes)));
    }
    const int64_t from = at + copy.shift(j), bytes = least(copy.begin(j + 1), stop) - at;
    if (bytes <= kShort && at + kShort <= stop && from + kShort <= input_bytes) {
      std::memcpy(copy.output + at, input + from, kShort);
    } else if (bytes >= kLongSegment && copy.bytes >= kStreamFrom) {
      copy_around_cache(copy.output + at, input + from, bytes);
    } else {
      std::memcpy(copy.output + at, input + from, bytes);
    }
    at += bytes;
  }
}

class Cpu {
 public:
  static constexpr bool kReadsAreFree = true;

  explicit Cpu(Caller& caller) : caller_(caller) {}

  template <class Items>
  const int64_t* prefix_sums(const Items& items, int64_t count, const Conditions& conditions) {
    const auto first_entry = [](int64_t item) { return item; };
    return sums(count, count, conditions, first_entry,
                [&](int64_t* table, int64_t from, int64_t to) {
                  const Items local = items;  // which the stores cannot alias
                  int64_t sum = 0;
                  for (int64_t i = from; i < to; ++i) {
                    table[i] = sum;
                    sum = add(sum, local(i));
                  }
                  return sum;
                });
  }

  // Only the sums at the groups' starts are stored.
  RowStarts row_starts(const Integers& lengths, int64_t groups, const SampleStarts& starts,
                       const Conditions& conditions, const int64_t** total) {
    const auto first_entry = [&](int64_t item) {
      return first_past(groups, [&](int64_t group) { return starts(group) >= item; });
    };
    const auto sum_between = [&](int64_t from, int64_t to) {
      return lengths.width == 8
                 ? sum_of(static_cast<const int64_t*>(lengths.data) + from, to - from)
                 : sum_of(static_cast<const int32_t*>(lengths.data) + from, to - from);
    };
    const auto fill = [&](int64_t* table, int64_t from, int64_t to) {
      int64_t sum = 0;
      for (int64_t group = first_entry(from); group < groups && starts(group) < to; ++group) {
        table[group] = sum = add(sum, sum_between(from, starts(group)));
        from = starts(group);
      }
      return add(sum, sum_between(from, to));
    };
    const int64_t* table = !starts.table && starts.stride == 1
                               ? prefix_sums(GivenSizes{lengths}, groups, conditions)
                               : sums(lengths.count, groups, conditions, first_entry, fill);
    *total = table + groups;
    return {table, {nullptr, 1}};
  }

  template <class Segments>
  void copy(const Copy<Segments>& copy, const Conditions&) {
    const int64_t mean = copy.bytes / copy.segments.count;
    const auto share = mean <= 8    ? copy_share<16, Segments>
                       : mean <= 40 ? copy_share<64, Segments>
                                    : copy_share<128, Segments>;
    split(copy.work(), kWorkPerTask, [&](int64_t from, int64_t to) { share(copy, from, to); });
  }

  void read(const Conditions& conditions, int64_t* sums) { conditions.read(sums); }
  void report(const Request& request) { report_fault(request); }

 private:
  // Calls body(from, to) for ranges of `step` that cover 0 to count.
  template <class Body>
  void split(int64_t count, int64_t step, const Body& body) {
    auto task = [&](size_t i) { body(i * step, least((i + 1) * step, count)); };
    const auto call = [](void* data, size_t i) { (*static_cast<decltype(task)*>(data))(i); };
    if (count > step) {
      caller_.parallel_for(divide_up(count, step), call, &task);
    } else if (count > 0) {
      task(0);
    }
  }

  // A table of entries + 1 sums over `count` items. fill(table, from, to) writes the entries that
  // lie in a range of items, which are those from first_entry(from) on, as if it were the first
  // range, and returns its sum.
  template <class FirstEntry, class Fill>
  const int64_t* sums(int64_t count, int64_t entries, const Conditions& conditions,
                      const FirstEntry& first_entry, const Fill& fill) {
    int64_t* table = new_table(caller_, entries);
    if (!conditions.hold()) {
      table[entries] = kBad;
      return table;
    }
    std::vector<int64_t> bases(divide_up(count, kItemsPerTask) + 1);
    split(count, kItemsPerTask, [&](int64_t from, int64_t to) {
      bases[from / kItemsPerTask + 1] = fill(table, from, to);
    });
    for (size_t i = 1; i < bases.size(); ++i) bases[i] = add(bases[i], bases[i - 1]);
    split(count, kItemsPerTask, [&](int64_t from, int64_t to) {
      const uint64_t base = bases[from / kItemsPerTask];  // if it wraps, the total is kBad
      for (int64_t i = first_entry(from), end = first_entry(to); base && i < end; ++i)
        table[i] += base;
    });
    for (int64_t i = first_entry(count); i <= entries; ++i) table[i] = bases.back();
    return table;
  }

  Caller& caller_;
};

}  // namespace

void run_on_cpu(const Request& request, Caller& caller) {
  Cpu cpu(caller);
  run_steps(cpu, request, caller);
}

}  // namespace onnxopt
