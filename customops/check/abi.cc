// Compiles only if src/ort/api.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/api.h"

namespace onnxopt::ort {

// A type with its enums written as int, and without noexcept.
template <class T, class = void>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T>>> {
  static_assert(sizeof(T) == sizeof(int));
  using Type = int;
};
template <class T>
struct Plain<T*, std::enable_if_t<std::is_enum_v<T>>> {
  using Type = typename Plain<T>::Type*;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Plain<Result (*)(Parameters...) noexcept(kNoexcept)> {
  using Type = typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);
};

#define SAME_TYPE(Ours, Theirs, name) \
  static_assert(std::is_same_v<decltype(Ours::name), Plain<decltype(Theirs::name)>::Type>, #name);
#define SAME_MEMBER(Ours, Theirs, name) \
  SAME_TYPE(Ours, Theirs, name)         \
  static_assert(offsetof(Ours, name) == offsetof(Theirs, name), #name);

static_assert(ORT_API_VERSION >= kApiVersion);
static_assert(kAnyDtype == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_MEMBER(ApiBase, OrtApiBase, GetApi)
SAME_MEMBER(ApiBase, OrtApiBase, GetVersionString)
SAME_MEMBER(CustomOp, OrtCustomOp, version)
SAME_MEMBER(Allocator, OrtAllocator, version)
SAME_MEMBER(Allocator, OrtAllocator, Alloc)
SAME_MEMBER(Allocator, OrtAllocator, Free)
SAME_MEMBER(Allocator, OrtAllocator, Info)
SAME_MEMBER(Allocator, OrtAllocator, Reserve)

#define X(position, name, ...) \
  SAME_TYPE(Api, OrtApi, name) \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*), #name);
ONNXOPT_ORT_SLOTS(X)
#undef X

#define X(name, ...) SAME_MEMBER(CustomOp, OrtCustomOp, name)
ONNXOPT_ORT_CALLBACKS(X)
#undef X

#define X(ours, value, theirs) static_assert(ours == theirs);
ONNXOPT_ORT_CONSTANTS(X)
#undef X

#define X(ours, value, theirs, bytes) static_assert(ours == ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs);
ONNXOPT_ORT_DTYPES(X)
#undef X

}  // namespace onnxopt::ort
