// What a call of any op takes and needs, free of onnxruntime's types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define ONNXOPT_SHARED __host__ __device__ __forceinline__
#else
#define ONNXOPT_SHARED inline
#endif

namespace onnxopt {

// The inputs break the op's contract.
struct BadData : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// This is left to say when a kernel has met bad data, and `check_data` then finds none.
constexpr char kInputsChanged[] = "the inputs changed while the op was running";

// An int32 or int64 array, in the memory of the device that runs the op.
struct Integers {
  const void* data = nullptr;
  int64_t count = 0;
  int width = 8;  // in bytes

  ONNXOPT_SHARED int64_t operator[](int64_t i) const {
    return width == 8 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Words an item for an error message, as in "offsets[3] is -1".
inline std::string describe(const char* name, const Integers& array, int64_t i) {
  return std::string(name) + "[" + std::to_string(i) + "] is " + std::to_string(array[i]);
}

// What one call of any op needs from whoever makes it.
class Resources {
 public:
  // Lasts until the work that the call has queued is done.
  virtual void* scratch(size_t bytes) = 0;
  virtual void parallel_for(size_t tasks, void (*task)(void*, size_t), void* data) = 0;
  virtual void* stream() = 0;

 protected:
  ~Resources() = default;
};

}  // namespace onnxopt
