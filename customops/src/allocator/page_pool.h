// The runner's allocator: resident memory follows what is in use, and freed pages are reused.
//
// onnxruntime's arena holds up to twice what is in use and never shrinks, while malloc takes a page
// fault for each page of each large tensor. Here a free span that is too short is moved and grown
// by the kernel, which keeps its pages, so fragmentation costs no memory. Linux only, for mremap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

namespace onnxopt {

class PagePool {
 public:
  // Throws std::bad_alloc. The result is aligned to 64 bytes.
  void* allocate(size_t bytes);
  void free(void* address);
  // Returns free pages to the system until at most `bytes` of them are left.
  void trim(size_t bytes);

  // Until `close_account`, the calling thread may take only `allowance` bytes more than it frees.
  static void open_account(size_t allowance);
  // Returns the allowance that a refused allocation would have needed, or 0 if none was refused.
  static size_t close_account();

  // Hands over one span that is still in use from the thread's last account, or returns null. The
  // caller may map other pages there, and must free it too. The second `free` unmaps it.
  void* detach(size_t& bytes);

  // Around a fork, so that the child does not inherit a lock that no thread of its own holds.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  struct Span {
    size_t bytes;
    uint64_t mapping;  // mremap takes only a range inside one, so only those spans are joined
    uint64_t account = 0;
  };

  char* take(size_t bytes, uint64_t& mapping);
  void release_beyond(size_t bytes);

  std::mutex mutex_;
  std::map<char*, Span> free_;
  std::unordered_map<void*, Span> used_;
  struct Detached {
    size_t bytes;
    int owners;
  };
  std::unordered_map<void*, Detached> detached_;
  size_t free_bytes_ = 0, used_bytes_ = 0;
  uint64_t mappings_ = 0;
};

}  // namespace onnxopt
