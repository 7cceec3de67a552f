#include "allocator/page_pool.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "allocator/workers.h"

namespace onnxopt {
namespace {

constexpr size_t kLeastPooled = 64 << 10;
// Up to this much, fragmentation is cheaper than the page faults that would undo it.
constexpr size_t kAlwaysHeld = 12 << 20;
constexpr size_t kAlignment = 64;
constexpr size_t kOverrun = 64;  // some of onnxruntime's kernels read a little past the end
constexpr size_t kHeader = 256;  // what onnxruntime takes from the heap to describe a tensor

struct Account {
  bool open = false;
  uint64_t number = 0;
  int64_t allowance = 0, taken = 0, wanted = 0;

  void charge(size_t bytes) {
    if (!open) return note_allocation();
    if (const int64_t total = taken + static_cast<int64_t>(bytes); total > allowance) {
      wanted = std::max(wanted, total);
      wait_for_workers();
      throw std::bad_alloc();
    }
    taken += bytes;
  }
};
thread_local Account account;
std::atomic<uint64_t> accounts;

size_t page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

void* PagePool::allocate(size_t bytes) {
  bytes = std::min(bytes, SIZE_MAX / 4);  // which no system gives, and no sum below overflows
  if (bytes < kLeastPooled) {
    const size_t padded = round_up(bytes + kOverrun, kAlignment);
    account.charge(padded + kHeader);
    void* address = std::aligned_alloc(kAlignment, padded);
    if (!address) throw std::bad_alloc();
    account.taken += malloc_usable_size(address) - padded;
    return address;
  }
  Span span{round_up(bytes + kOverrun, page_size()), 0, account.open ? account.number : 0};
  account.charge(span.bytes);
  const std::lock_guard<std::mutex> lock(mutex_);
  const size_t held = std::max(used_bytes_ + free_bytes_, kAlwaysHeld);
  char* address = take(span.bytes, span.mapping);
  used_[address] = span;
  used_bytes_ += span.bytes;
  release_beyond(held);  // so more is held only when more is in use
  return address;
}

// From the shortest free span that is long enough, or else by growing the longest.
char* PagePool::take(size_t bytes, uint64_t& mapping) {
  const auto best = std::min_element(free_.begin(), free_.end(), [&](auto& a, auto& b) {
    const size_t first = a.second.bytes, second = b.second.bytes;
    return first >= bytes && second >= bytes ? first < second : first > second;
  });
  if (best != free_.end() && best->second.bytes >= bytes) {
    const auto [address, span] = *best;
    if (span.bytes > bytes) free_[address + bytes] = {span.bytes - bytes, span.mapping};
    free_.erase(best);
    free_bytes_ -= bytes;
    mapping = span.mapping;
    return address;
  }
  void* address = MAP_FAILED;
  const bool small = used_bytes_ + free_bytes_ + bytes <= kAlwaysHeld;
  if (best != free_.end() && !small)
    address = mremap(best->first, best->second.bytes, bytes, MREMAP_MAYMOVE);
  if (address != MAP_FAILED) {
    free_bytes_ -= best->second.bytes;
    free_.erase(best);
  } else {
    if (!small) release_beyond(0);
    address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    madvise(address, bytes, MADV_HUGEPAGE);  // only a hint, which makes fresh pages far cheaper
  }
  mapping = ++mappings_;
  return static_cast<char*>(address);
}

void PagePool::free(void* address) {
  const auto to_heap = [&] {
    account.taken -= malloc_usable_size(address) + kHeader;
    std::free(address);
  };
  if (reinterpret_cast<uintptr_t>(address) % page_size()) return to_heap();
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = used_.find(address);
  if (found == used_.end()) {
    const auto lent = detached_.find(address);
    if (lent == detached_.end()) return to_heap();
    if (--lent->second.owners) return;
    munmap(address, lent->second.bytes);
    detached_.erase(lent);
    return;
  }
  const Span span = found->second;
  account.taken -= span.bytes;
  used_.erase(found);
  used_bytes_ -= span.bytes;
  free_bytes_ += span.bytes;
  const auto join_next = [&](auto left) {
    const auto right = std::next(left);
    if (right != free_.end() && left->first + left->second.bytes == right->first &&
        left->second.mapping == right->second.mapping) {
      left->second.bytes += right->second.bytes;
      free_.erase(right);
    }
  };
  const auto added = free_.emplace(static_cast<char*>(address), span).first;
  join_next(added);
  if (added != free_.begin()) join_next(std::prev(added));
}

void PagePool::trim(size_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  release_beyond(used_bytes_ + bytes);
}

void PagePool::open_account(size_t allowance) {
  account = {true, ++accounts, static_cast<int64_t>(std::min(allowance, SIZE_MAX / 4))};
}

size_t PagePool::close_account() {
  account.open = false;
  return account.wanted;
}

void* PagePool::detach(size_t& bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = std::find_if(used_.begin(), used_.end(), [](const auto& entry) {
    return entry.second.account && entry.second.account == account.number;
  });
  if (found == used_.end()) return nullptr;
  void* const address = found->first;
  bytes = found->second.bytes;
  detached_[address] = {bytes, 2};
  used_bytes_ -= bytes;
  used_.erase(found);
  return address;
}

// The shortest spans go first, being the least likely to be of use.
void PagePool::release_beyond(size_t bytes) {
  while (!free_.empty() && used_bytes_ + free_bytes_ > bytes) {
    const auto shortest = std::min_element(free_.begin(), free_.end(), [](auto& a, auto& b) {
      return a.second.bytes < b.second.bytes;
    });
    Span& span = shortest->second;
    const size_t cut =
        std::min(span.bytes, round_up(used_bytes_ + free_bytes_ - bytes, page_size()));
    span.bytes -= cut;
    free_bytes_ -= cut;
    munmap(shortest->first + span.bytes, cut);
    if (span.bytes == 0) free_.erase(shortest);
  }
}

}  // namespace onnxopt
