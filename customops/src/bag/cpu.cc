// Chooses a variant, and cuts a call into tasks and panels.
#include "bag/cpu.h"

#include <atomic>

#ifdef ONNXOPT_AVX
#include <cpuid.h>
#endif

namespace onnxopt {
namespace {

// Work is counted in bytes of rows, plus these for each row and each bag.
constexpr int64_t kWorkPerRow = 64;
constexpr int64_t kRowsPerBag = 2;
constexpr int64_t kWorkPerTask = 1 << 18;
constexpr int64_t kMostTasks = 256;
constexpr int64_t kFirstBytes = 512;  // of a row; the CPU follows a longer one by itself

// Whether the offsets lie in `indices` and never go down.
template <class Offset>
bool are_in_order(const Bags& bags) {
  const Offset* const offsets = static_cast<const Offset*>(bags.offsets.data) + bags.first;
  const int64_t count = bags.count;
  uint64_t signs = offsets[count];  // without a comparison, the loop is vectorized for any CPU
  for (int64_t b = 0; b < count; ++b)
    signs |= (uint64_t(offsets[b + 1]) - uint64_t(offsets[b])) | uint64_t(offsets[b]);
  return int64_t(signs) >= 0 && offsets[count] <= bags.indices.count;
}

// A feature's row as panels whose numbers of vectors differ by one at most, so none is below a
// vector.
class Panels {
 public:
  Panels(const Bags& bags, const CpuVariant* variant) : bags_(bags) {
    while (bags.table.width < variant->lanes) variant = variant->narrower;
    const int64_t vectors = divide_up(bags.table.width, variant->lanes);
    const bool plain = bags.table.bits == 32 && !bags.weights && bags.mode != Mode::kMax;
    const bool doubled = plain && vectors % kDoublePanelVectors == 0;
    count_ = divide_up(vectors, doubled ? kDoublePanelVectors : kPanelVectors);
    wide_count_ = vectors % count_;
    const int narrow = int(vectors / count_);
    for (int wide = 0; wide <= (wide_count_ > 0); ++wide) {
      loops_[wide] = variant->loop(bags, narrow + wide);
      widths_[wide] = (narrow + wide) * variant->lanes;
    }
  }

  bool pool(int64_t first, int64_t last) const {
    const int64_t width = bags_.table.width, horizon = this->horizon();
    if (count_ == 1) return loops_[0](bags_, {0, width}, {first, last, horizon});
    // Bag by bag, so that the later panels find the rows' pages still mapped in the TLB.
    for (int64_t b = first; b < last; ++b) {
      for (int64_t p = 0, column = 0; p < count_; ++p) {
        const bool wide = p < wide_count_;
        const Panel panel{column, least(widths_[wide], width - column)};
        if (!loops_[wide](bags_, panel, {b, b + 1, horizon})) return false;
        column += panel.width;
      }
    }
    return true;
  }

  // The loops ask only for the rows after these.
  void prefetch_first_rows(int64_t bag) const {
    const uint64_t row_bytes = bags_.table.row_bytes();
    const int64_t bytes = least(row_bytes, kFirstBytes), start = bags_.bound(bag);
    for (int64_t i = start, end = least(start + rows_ahead(row_bytes), horizon()); i < end; ++i) {
      const uintptr_t row =
          reinterpret_cast<uintptr_t>(bags_.table.data) + bags_.row(i) * row_bytes;
      for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(row + at);
      if (row_bytes % kLineBytes != 0) prefetch(row + bytes - 1);
    }
  }

 private:
  // Offsets that lead from a bag up to the horizon step over each position between, so those all
  // lie in some bag, even where offsets also go down. It lies past the task, since the same thread
  // often takes the next one.
  int64_t horizon() const { return bags_.bound(bags_.count); }

  const Bags& bags_;
  int64_t count_, wide_count_;
  PanelLoop loops_[2] = {};
  int64_t widths_[2] = {};
};

// One feature's stretch of the work of a call.
struct Stretch {
  const Bags& bags;
  Panels panels;
  bool in_order;
  int64_t start;

  // Offsets that go down say nothing of the work, and the bags are shared out evenly.
  int64_t work_before(int64_t b) const {
    const int64_t rows = (in_order ? bags.bound(b) - bags.bound(0) : 0) + b * kRowsPerBag;
    return start + rows * least(bags.table.row_bytes() + kWorkPerRow, kWorkPerTask);
  }
  int64_t end() const { return work_before(bags.count); }

  // The first bag that starts at or after this point of the work.
  int64_t first_bag(int64_t work) const {
    if (work <= start) return 0;
    if (work >= end()) return bags.count;
    return first_past(bags.count, [&](int64_t b) { return work_before(b) >= work; });
  }
};

// Equal shares of the work of all features, one after the other. A task finds its own bags, so no
// thread waits for that. A bag is never cut, so its rows are taken in order however the tasks fall.
struct Tasks {
  std::vector<Stretch> stretches;
  int64_t share = 0;
  std::atomic<bool> sound{true};

  static void run(void* data, size_t task) {
    Tasks& tasks = *static_cast<Tasks*>(data);
    if (!tasks.pool(task * tasks.share, (task + 1) * tasks.share)) tasks.sound = false;
  }

  bool pool(int64_t from, int64_t to) const {
    const int64_t count = stretches.size();
    int64_t f = first_past(count, [&](int64_t j) { return stretches[j].end() > from; });
    if (f == count) return true;
    int64_t first = stretches[f].first_bag(from);
    stretches[f].panels.prefetch_first_rows(first);
    for (bool more = true; more; ++f, first = 0) {
      more = f + 1 < count && stretches[f + 1].start < to;
      // In a small batch, a feature has too few rows to hide the wait for its own.
      if (more) stretches[f + 1].panels.prefetch_first_rows(0);
      if (!stretches[f].panels.pool(first, stretches[f].first_bag(to))) return false;
    }
    return true;
  }
};

bool pool(const Batch& batch, Resources& resources, const CpuVariant& variant) {
  Tasks tasks;
  tasks.stretches.reserve(batch.features.size());
  int64_t work = 0;
  for (const Bags& bags : batch.features) {
    if (bags.table.width == 0) continue;
    const bool in_order =
        bags.offsets.width == 8 ? are_in_order<int64_t>(bags) : are_in_order<int32_t>(bags);
    if (bags.strict && !in_order) return false;
    tasks.stretches.push_back({bags, Panels(bags, &variant), in_order, work});
    work = tasks.stretches.back().end();
  }
  // Rows of no width leave nothing to pool, but the data is checked all the same.
  if (tasks.stretches.size() < batch.features.size()) check_data(batch);
  const int64_t bags = batch.size() * tasks.stretches.size();
  const int64_t count = least(work / kWorkPerTask, least(bags, kMostTasks));
  if (count < 2) return tasks.pool(0, work);
  tasks.share = divide_up(work, count);
  resources.parallel_for(count, Tasks::run, &tasks);
  return tasks.sound;
}

}  // namespace

std::vector<const CpuVariant*> cpu_variants() {
  std::vector<const CpuVariant*> variants{&kPortable};
#if defined(ONNXOPT_AVX)
  // The builtin also asks whether the system saves the registers. Not all compilers' know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    variants.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512f")) variants.push_back(&kAvx512);
  }
#elif defined(ONNXOPT_NEON)
  variants.push_back(&kNeon);
#endif
  return variants;
}

const CpuVariant& best_cpu_variant() {
  static const CpuVariant* const best = cpu_variants().back();
  return *best;
}

void pool_on_cpu(const Batch& batch, Resources& resources, const CpuVariant& variant) {
  if (batch.size() == 0 || pool(batch, resources, variant)) return;
  check_data(batch);
  throw BadData(kInputsChanged);
}

}  // namespace onnxopt
