// Both reordering ops on the caller's thread pool: finds and checks the segments, then moves them.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "permute/cpu_copy.h"
#include "permute/segments.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kItemsPerTask = 1 << 15;
constexpr int64_t kWorkPerTask = 1 << 18;
static_assert(kItemsPerTask % kSegmentsPerBlock == 0);

// Calls body(items) with a pointer of the array's own type, so that no loop has to test the width.
template <class Body>
auto with_type(const Integers& array, const Body& body) {
  return array.width == 8 ? body(static_cast<const int64_t*>(array.data))
                          : body(static_cast<const int32_t*>(array.data));
}

// Sums at most kItemsPerTask sizes, and calls visit(i, sum of those before) for each. A fault is
// looked for afterwards, which keeps the loop short, and gives kBad.
template <class Integer, class Visit>
int64_t sum_of(const Integer* sizes, int64_t from, int64_t to, const Visit& visit) {
  using Unsigned = std::make_unsigned_t<Integer>;
  uint64_t sum = 0;
  Unsigned bits = 0;
  for (int64_t i = from; i < to; ++i) {
    const Unsigned size = sizes[i];
    visit(i, sum);
    sum += size;
    bits |= size;
  }
  if (Integer(bits) < 0) return kBad;
  if (bits <= uint64_t(kBad) / kItemsPerTask) return sum;
  int64_t careful = 0;
  for (int64_t i = from; i < to; ++i) careful = add(careful, sizes[i]);
  return careful;
}

// One call. An Offset holds any position in `lengths` or `values`.
template <class Offset>
class Reordering {
 public:
  Reordering(const Request& request, Caller& caller)
      : request_(request), selection_(select(request)), caller_(caller) {}

  void run() {
    const Integers& lengths = request_.lengths;
    if (request_.keys == 0) check_data(request_);  // as no index will be read
    Starts first_sample{nullptr, selection_.stride};
    if (request_.batch_sizes) first_sample = starts(*request_.batch_sizes, lengths.count);
    // Where a group is a single list, the size of its segment is also its entry in `lengths`.
    const bool single = !request_.batch_sizes && selection_.stride == 1;
    const auto rows = list(
        single ? starts(lengths, request_.values.count) : first_rows(first_sample), request_.total);
    const auto samples = single ? Listing<Offset>{} : list(first_sample, request_.total_samples);

    const int64_t sample_count = single ? rows.count : samples.total();
    checked_product(sample_count, lengths.width);
    checked_product(rows.total(), most(request_.values.width, request_.weights.width));
    const Results results = caller_.allocate(sample_count, rows.total());
    if (single) {
      write_sizes(rows, results.lengths);
    } else {
      copy(samples, {lengths.data, lengths.count, lengths.width}, results.lengths);
    }
    copy(rows, request_.values, results.values);
    copy(rows, request_.weights, results.weights);
  }

 private:
  using Segment = typename Listing<Offset>::Segment;

  // Where each group starts: from a table, or else at equal distances.
  struct Starts {
    const Offset* table;
    int64_t stride = 0;

    int64_t operator()(int64_t group) const { return table ? table[group] : group * stride; }
  };

  // The prefix sums of `sizes`, which must add up to `total`.
  Starts starts(const Integers& sizes, int64_t total) {
    const auto first_entry = [](int64_t item) { return item; };
    const auto fill = [&](Offset* table, int64_t from, int64_t to) {
      return with_type(sizes, [=](const auto* items) {
        return sum_of(items, from, to, [=](int64_t i, uint64_t sum) { table[i] = Offset(sum); });
      });
    };
    return sums(sizes.count, sizes.count, total, first_entry, fill);
  }

  // The prefix sums of `lengths`, only at each group's first sample.
  Starts first_rows(const Starts& first_sample) {
    const int64_t groups = selection_.groups;
    const auto first_entry = [&](int64_t item) {
      return first_past(groups, [&](int64_t group) { return first_sample(group) >= item; });
    };
    const auto fill = [&](Offset* table, int64_t from, int64_t to) {
      return with_type(request_.lengths, [&](const auto* lengths) {
        const auto nothing = [](int64_t, uint64_t) {};
        int64_t sum = 0;
        for (int64_t g = first_entry(from); g < groups && first_sample(g) < to; ++g) {
          sum = add(sum, sum_of(lengths, from, first_sample(g), nothing));
          table[g] = Offset(sum);
          from = first_sample(g);
        }
        return add(sum, sum_of(lengths, from, to, nothing));
      });
    };
    return sums(request_.lengths.count, groups, request_.values.count, first_entry, fill);
  }

  // A table of entries + 1 sums over `count` items, which must add up to `total`. No entry is then
  // too large for an Offset. fill(table, from, to) writes the entries that lie in a range of items,
  // which are those from first_entry(from) on, as if it were the first range, and returns its sum.
  template <class FirstEntry, class Fill>
  Starts sums(int64_t count, int64_t entries, int64_t total, const FirstEntry& first_entry,
              const Fill& fill) {
    Offset* table = scratch<Offset>(add(entries, 1));
    std::vector<int64_t> bases(divide_up(count, kItemsPerTask) + 1);
    split(count, kItemsPerTask, [&](int64_t from, int64_t to) {
      bases[from / kItemsPerTask + 1] = fill(table, from, to);
    });
    accumulate(bases.data(), bases.size() - 1, total);
    split(count, kItemsPerTask, [&](int64_t from, int64_t to) {
      const Offset base = Offset(bases[from / kItemsPerTask]);
      for (int64_t i = first_entry(from), end = first_entry(to); base && i < end; ++i)
        table[i] += base;
    });
    std::fill(table + first_entry(count), table + entries + 1, Offset(total));
    return {table};
  }

  // The selected groups, each of which lies from start(group) to start(group + 1).
  Listing<Offset> list(const Starts& start, std::optional<int64_t> total) {
    const int64_t count = selection_.count, blocks = divide_up(count, kSegmentsPerBlock);
    Segment* segments = scratch<Segment>(add(count, kMostAhead));
    int64_t* begins = new_table(caller_, blocks);
    std::fill_n(segments + count, kMostAhead, Segment{});
    split(count, kItemsPerTask, [&](int64_t from, int64_t to) {
      for (int64_t j = from; j < to; j += kSegmentsPerBlock) {
        begins[j / kSegmentsPerBlock + 1] = with_type(selection_.indices, [&](const auto* indices) {
          return list_block(indices, start, segments, j, least(j + kSegmentsPerBlock, to));
        });
      }
    });
    accumulate(begins, blocks, total);
    return {segments, count, begins};
  }

  // Writes a range of segments. Returns the sum of their sizes, or kBad for an index out of range.
  template <class Index>
  int64_t list_block(const Index* indices, const Starts start, Segment* segments, int64_t j,
                     int64_t to) const {
    const int64_t count = selection_.indices.count, choices = selection_.choices;
    int64_t sum = 0;
    for (int64_t round = j / count; j < to; ++round) {
      for (const int64_t end = least(to, (round + 1) * count); j < end; ++j) {
        const int64_t index = indices[j - round * count];
        if (uint64_t(index) >= uint64_t(choices)) return kBad;
        const int64_t group = round * choices + index;
        const Offset source = Offset(start(group)), size = Offset(start(group + 1) - source);
        segments[j] = {source, size};
        sum = sizeof(Offset) < sizeof sum ? sum + size : add(sum, size);
      }
    }
    return sum;
  }

  // Turns the sizes in table[1] to table[count] into prefix sums. Throws for bad data, which has
  // made the total kBad or other than the one that is wanted.
  void accumulate(int64_t* table, int64_t count, std::optional<int64_t> wanted) const {
    table[0] = 0;
    for (int64_t i = 1; i <= count; ++i) table[i] = add(table[i], table[i - 1]);
    if (table[count] != kBad && table[count] == wanted.value_or(table[count])) return;
    check_data(request_);
    throw BadData(kInputsChanged);
  }

  void write_sizes(const Listing<Offset>& listing, void* output) {
    if (output == nullptr) return;
    with_type(request_.lengths, [&](const auto* like) {
      using Length = std::decay_t<decltype(*like)>;
      split(listing.count, kItemsPerTask, [&](int64_t from, int64_t to) {
        std::transform(listing.segments + from, listing.segments + to,
                       static_cast<Length*>(output) + from,
                       [](const Segment& segment) { return Length(segment.size); });
      });
    });
  }

  void copy(const Listing<Offset>& listing, const Rows& input, void* output) {
    if (output == nullptr || listing.total() == 0 || input.width == 0) return;
    const Copy<Offset> job(listing, input, output);
    split(job.work(), kWorkPerTask, [&](int64_t from, int64_t to) { job.share(from, to); });
  }

  template <class Item>
  Item* scratch(int64_t count) {
    return static_cast<Item*>(caller_.scratch(checked_product(count, sizeof(Item))));
  }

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

  const Request& request_;
  const Selection selection_;
  Caller& caller_;
};

}  // namespace
}  // namespace onnxopt::cpu

void onnxopt::reorder_on_cpu(const Request& request, Caller& caller) {
  if (most(request.values.count, request.lengths.count) <= INT32_MAX) {
    cpu::Reordering<int32_t>(request, caller).run();
  } else {
    cpu::Reordering<int64_t>(request, caller).run();
  }
}
