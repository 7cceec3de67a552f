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

// A row as panels whose numbers of vectors differ by one at most, so none is below a vector.
class Panels {
 public:
  Panels(const Bags& bags, const CpuVariant* variant) : bags_(bags) {
    while (bags.width < variant->lanes) variant = variant->narrower;
    const int64_t vectors = divide_up(bags.width, variant->lanes);
    const bool plain = !bags.half && !bags.weights && bags.mode != Mode::kMax;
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
    // Offsets that lead from a bag up to the horizon step over each position between, so those
    // all lie in some bag, even where offsets also go down. It lies past this task, since the same
    // thread often takes the next one.
    const int64_t horizon = bags_.bound(bags_.count());
    prefetch_first_rows(bags_.bound(first), horizon);
    if (count_ == 1) return loops_[0](bags_, {0, bags_.width}, {first, last, horizon});
    // Bag by bag, so that the later panels find the rows' pages still mapped in the TLB.
    for (int64_t b = first; b < last; ++b) {
      for (int64_t p = 0, column = 0; p < count_; ++p) {
        const bool wide = p < wide_count_;
        const Panel panel{column, least(widths_[wide], bags_.width - column)};
        if (!loops_[wide](bags_, panel, {b, b + 1, horizon})) return false;
        column += panel.width;
      }
    }
    return true;
  }

 private:
  // The loops ask only for the rows after these.
  void prefetch_first_rows(int64_t start, int64_t horizon) const {
    const uint64_t row_bytes = bags_.width * bags_.item_size();
    const int64_t bytes = least(row_bytes, kFirstBytes);
    for (int64_t i = start; i < least(start + rows_ahead(row_bytes), horizon); ++i) {
      const uintptr_t row = reinterpret_cast<uintptr_t>(bags_.table) + bags_.row(i) * row_bytes;
      for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(row + at);
    }
  }

  const Bags& bags_;
  int64_t count_, wide_count_;
  PanelLoop loops_[2] = {};
  int64_t widths_[2] = {};
};

// Whether the offsets lie in `indices` and never go down.
template <class Offset>
bool are_in_order(const Bags& bags) {
  const Offset* const offsets = static_cast<const Offset*>(bags.offsets.data);
  const int64_t count = bags.count();
  uint64_t signs = offsets[count];  // without a comparison, the loop is vectorized for any CPU
  for (int64_t b = 0; b < count; ++b)
    signs |= (uint64_t(offsets[b + 1]) - uint64_t(offsets[b])) | uint64_t(offsets[b]);
  return int64_t(signs) >= 0 && offsets[count] <= bags.indices.count;
}

// Equal shares of the rows that the offsets pass, with a few more counted for each bag. A task
// finds its own bags, so no thread waits for that. A bag is never cut, so its rows are taken in
// order however the tasks fall.
struct Tasks {
  const Bags& bags;
  const Panels& panels;
  const bool in_order;
  int64_t count = 1;
  std::atomic<bool> sound{true};

  // Offsets that go down say nothing of the work, and the bags are shared out evenly.
  int64_t work_before(int64_t b) const {
    return (in_order ? bags.bound(b) - bags.bound(0) : 0) + b * kRowsPerBag;
  }

  int64_t first_bag(int64_t task) const {
    const int64_t share = divide_up(work_before(bags.count()), count);
    int64_t low = 0, high = bags.count();
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      const bool before = work_before(middle) < task * share;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }

  static void run(void* data, size_t task) {
    Tasks& tasks = *static_cast<Tasks*>(data);
    const int64_t first = tasks.first_bag(task), last = tasks.first_bag(task + 1);
    if (first < last && !tasks.panels.pool(first, last)) tasks.sound = false;
  }
};

bool pool(const Bags& bags, Resources& resources, const CpuVariant& variant) {
  const bool in_order =
      bags.offsets.width == 8 ? are_in_order<int64_t>(bags) : are_in_order<int32_t>(bags);
  if (bags.strict && !in_order) return false;
  const Panels panels(bags, &variant);
  Tasks tasks{bags, panels, in_order};
  const int64_t rows_per_task =
      divide_up(kWorkPerTask, bags.width * bags.item_size() + kWorkPerRow);
  tasks.count =
      least(tasks.work_before(bags.count()) / rows_per_task, least(bags.count(), kMostTasks));
  if (tasks.count < 2) return panels.pool(0, bags.count());
  resources.parallel_for(tasks.count, Tasks::run, &tasks);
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

void pool_on_cpu(const Bags& bags, Resources& resources, const CpuVariant& variant) {
  if (bags.count() == 0) return;
  if (bags.width == 0) return report_fault(bags);
  if (pool(bags, resources, variant)) return;
  report_fault(bags);
  throw BadData("the inputs changed while the op was running");
}

}  // namespace onnxopt
