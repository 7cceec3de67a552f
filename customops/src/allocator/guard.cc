#include "allocator/guard.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace onnxopt {
namespace {

// A signal handler can take no lock, so the ranges lie in a fixed table. A free slot ends at 0.
struct Range {
  std::atomic<uintptr_t> start, end;
};
constexpr int kSlots = 4096;
Range ranges[kSlots];
struct sigaction previous;
const uintptr_t page = sysconf(_SC_PAGESIZE);

void on_bus_error(int number, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  const auto at = reinterpret_cast<uintptr_t>(info->si_addr), first = at / page * page;
  for (const Range& range : ranges) {
    const uintptr_t start = range.start, end = range.end;
    if (is_fault && start && start <= at && at < end &&
        mmap(reinterpret_cast<void*>(first), end - first, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  sigaction(number, &previous, nullptr);
  previous = {};  // the default, in case that handler passes the signal back
  if (!is_fault) raise(number);  // a fault comes again by itself
}

// Python's faulthandler, for one, may have taken the signal since the last call.
void install() {
  struct sigaction ours = {}, found = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  if (sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_bus_error) previous = found;
}

}  // namespace

int guard(const void* address, size_t bytes) {
  install();
  const auto start = reinterpret_cast<uintptr_t>(address);
  for (int slot = 0; slot < kSlots; ++slot) {
    if (uintptr_t free = 0; ranges[slot].end.compare_exchange_strong(free, start + bytes)) {
      ranges[slot].start = start;
      return slot;
    }
  }
  return -1;
}

void unguard(int slot) {
  ranges[slot].start = 0;
  ranges[slot].end = 0;
}

}  // namespace onnxopt
