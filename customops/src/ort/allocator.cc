// Offers the PagePool to the sessions that ask for onnxruntime's shared CPU allocator.
#include <pthread.h>

#include <exception>

#include "allocator/guard.h"
#include "allocator/page_pool.h"
#include "allocator/workers.h"
#include "ort/call.h"
#include "ort/library.h"

namespace onnxopt {
namespace {

// Never destroyed, since a tensor may be freed while the process exits.
PagePool& pool() {
  static PagePool* const instance = [] {
    pthread_atfork([] { pool().lock(); }, [] { pool().unlock(); }, [] { pool().unlock(); });
    return new PagePool;
  }();
  return *instance;
}

// onnxruntime does not look for a null result, but it does catch exceptions.
void* allocate(OrtAllocator*, size_t bytes) { return pool().allocate(bytes); }

OrtMemoryInfo* memory_info = nullptr;
ort::Allocator allocator{
    ort::kApiVersion, allocate, [](OrtAllocator*, void* address) { pool().free(address); },
    [](const OrtAllocator*) -> const OrtMemoryInfo* { return memory_info; }, allocate};

}  // namespace
}  // namespace onnxopt

// Returns whether it worked. The library must have been registered in some session options before.
ONNXOPT_EXPORT bool OnnxoptShareAllocator() {
  using namespace onnxopt;
  const ort::Api* api = registered_api();
  if (!api) return false;
  OrtEnv* environment = nullptr;
  bool shared = false;
  try {
    if (!memory_info)
      check(*api, api->CreateCpuMemoryInfo(ort::kDeviceAllocator, ort::kOnDevice, &memory_info));
    check(*api, api->CreateEnv(ort::kLogWarnings, "onnxopt", &environment));  // the existing one
    check(*api, api->RegisterAllocator(environment, reinterpret_cast<OrtAllocator*>(&allocator)));
    shared = true;
  } catch (const std::exception&) {  // the caller falls back to an arena
  }
  if (environment) api->ReleaseEnv(environment);
  return shared;
}

ONNXOPT_EXPORT void OnnxoptTrimAllocator(size_t bytes) { onnxopt::pool().trim(bytes); }
ONNXOPT_EXPORT void OnnxoptOpenAccount(size_t bytes) { onnxopt::PagePool::open_account(bytes); }
ONNXOPT_EXPORT size_t OnnxoptCloseAccount() { return onnxopt::PagePool::close_account(); }
ONNXOPT_EXPORT void* OnnxoptDetach(size_t* bytes) { return onnxopt::pool().detach(*bytes); }
ONNXOPT_EXPORT void OnnxoptFree(void* address) { onnxopt::pool().free(address); }
ONNXOPT_EXPORT int OnnxoptGuard(void* at, size_t bytes) { return onnxopt::guard(at, bytes); }
ONNXOPT_EXPORT void OnnxoptUnguard(int slot) { onnxopt::unguard(slot); }
ONNXOPT_EXPORT void OnnxoptStartWorkers(bool on) { onnxopt::start_workers(on); }
