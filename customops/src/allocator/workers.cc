#include "allocator/workers.h"

#include <dirent.h>
#include <sys/prctl.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <thread>

namespace onnxopt {
namespace {

using namespace std::chrono_literals;

constexpr char kName[] = "onnxopt-worker";
// Workers may never rest, since other runs use them too. If none has ever allocated, a moment shows
// that this is no parallel loop.
constexpr auto kMoment = 250ms, kLongest = 30'000ms;

thread_local bool starting = false;
std::atomic<bool> workers_allocate;

bool is_busy_worker(const std::string& thread) {
  std::string number, name, state;
  std::ifstream("/proc/self/task/" + thread + "/stat") >> number >> name >> state;
  return name == std::string("(") + kName + ")" && state != "S";
}

}  // namespace

void start_workers(bool on) {
  thread_local char own[16];
  if (on) prctl(PR_GET_NAME, own);
  prctl(PR_SET_NAME, on ? kName : own);
  starting = on;
}

void note_allocation() {
  if (starting) return;
  thread_local const bool is_worker = [] {
    char name[16] = "";
    return prctl(PR_GET_NAME, name) == 0 && std::strcmp(name, kName) == 0;
  }();
  if (is_worker) workers_allocate = true;
}

void wait_for_workers() {
  if (starting) return;  // no loop runs yet, and this thread has the name itself
  const auto start = std::chrono::steady_clock::now();
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir("/proc/self/task"), closedir);
  // One worker may wake another, or sleep on a lock for an instant, so all must rest three times.
  for (int quiet = 0; threads && quiet < 3; std::this_thread::sleep_for(1ms)) {
    if (std::chrono::steady_clock::now() - start > (workers_allocate ? kLongest : kMoment)) return;
    ++quiet;
    rewinddir(threads.get());
    while (const dirent* entry = quiet ? readdir(threads.get()) : nullptr)
      if (is_busy_worker(entry->d_name)) quiet = 0;
  }
}

}  // namespace onnxopt
