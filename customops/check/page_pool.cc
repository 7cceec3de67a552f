// Random allocations from several threads: none overlaps another, and little is held beyond them.
#include "allocator/page_pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

namespace {

constexpr int64_t kMiB = 1 << 20;

onnxopt::PagePool pool;
std::atomic<int64_t> in_use, most_in_use;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::_Exit(1);
}

int64_t resident() {
  int64_t size = 0, pages = 0;
  std::ifstream("/proc/self/statm") >> size >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

struct Block {
  char* data = nullptr;
  int64_t bytes = 0;
  char mark = 0;

  void release() {
    require(std::count(data, data + bytes, mark) == bytes, "a block was overwritten");
    pool.free(data);
    in_use -= bytes;
  }
};

void churn(int seed, int64_t baseline) {
  std::mt19937_64 random(seed);
  std::vector<Block> blocks(6);
  for (int round = 0; round < 1000; ++round) {
    Block& block = blocks[random() % blocks.size()];
    block.release();
    block.bytes = random() % (int64_t{4096} << random() % 13);
    const int64_t now = in_use += block.bytes;
    for (int64_t most = most_in_use; most < now && !most_in_use.compare_exchange_weak(most, now);) {
    }
    block.data = static_cast<char*>(pool.allocate(block.bytes));
    require(reinterpret_cast<uintptr_t>(block.data) % 64 == 0, "a block is not aligned");
    std::memset(block.data, block.mark = char(random()), block.bytes);
    require(resident() - baseline < most_in_use + 16 * kMiB, "more is held than was ever in use");
  }
  for (Block& block : blocks) block.release();
}

void check_accounts() {
  onnxopt::PagePool::open_account(3 * kMiB);
  for (int round = 0; round < 10000; ++round) pool.free(pool.allocate(round % 2 ? kMiB : 1000));
  void* const kept = pool.allocate(2 * kMiB);
  std::thread([] { pool.free(pool.allocate(8 * kMiB)); }).join();  // another thread is not held
  try {
    pool.allocate(2 * kMiB);
    require(false, "an allowance is exceeded");
  } catch (const std::bad_alloc&) {
  }
  require(onnxopt::PagePool::close_account() / kMiB == 4, "a refusal does not say what it needs");
  size_t bytes = 0;
  require(pool.detach(bytes) == kept && !pool.detach(bytes), "the wrong spans are detached");
  pool.free(kept);
  std::memset(kept, 1, bytes);  // its second owner still has it
  pool.free(kept);
}

}  // namespace

int main() {
  const int64_t baseline = resident();
  std::thread other(churn, 1, baseline);
  churn(2, baseline);
  other.join();
  check_accounts();
  require(resident() - baseline > 16 * kMiB, "freed pages are not kept");
  pool.trim(0);
  require(resident() - baseline < 4 * kMiB, "a trim does not give the pages back");
  std::puts("the page pool holds");
}
