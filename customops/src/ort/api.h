// The part of onnxruntime's C ABI that we use; no wheel ships its header. The ABI only ever grows
// at its end, so these slots hold in every release from 1.18 on. check/abi.cc compares them with
// the real header. Enums are written as int.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace onnxopt::ort {

constexpr uint32_t kApiVersion = 18;

using Status = OrtStatus*;
using Context = const OrtKernelContext*;
using TypeAndShape = const OrtTensorTypeAndShapeInfo*;

// clang-format off
// X(position in OrtApi, name, result, parameters)
#define ONNXOPT_ORT_SLOTS(X) \
  X(0, CreateStatus, Status, (int, const char*)) \
  X(2, GetErrorMessage, const char*, (const OrtStatus*)) \
  X(3, CreateEnv, Status, (int, const char*, OrtEnv**)) \
  X(26, CreateCustomOpDomain, Status, (const char*, OrtCustomOpDomain**)) \
  X(27, CustomOpDomain_Add, Status, (OrtCustomOpDomain*, const OrtCustomOp*)) \
  X(28, AddCustomOpDomain, Status, (OrtSessionOptions*, OrtCustomOpDomain*)) \
  X(51, GetTensorMutableData, Status, (OrtValue*, void**)) \
  X(60, GetTensorElementType, Status, (TypeAndShape, int*)) \
  X(61, GetDimensionsCount, Status, (TypeAndShape, size_t*)) \
  X(62, GetDimensions, Status, (TypeAndShape, int64_t*, size_t)) \
  X(65, GetTensorTypeAndShape, Status, (const OrtValue*, OrtTensorTypeAndShapeInfo**)) \
  X(69, CreateCpuMemoryInfo, Status, (int, int, OrtMemoryInfo**)) \
  X(75, AllocatorAlloc, Status, (OrtAllocator*, size_t, void**)) \
  X(76, AllocatorFree, Status, (OrtAllocator*, void*)) \
  X(77, AllocatorGetInfo, Status, (const OrtAllocator*, const OrtMemoryInfo**)) \
  X(86, KernelInfoGetAttribute_int64, Status, (const OrtKernelInfo*, const char*, int64_t*)) \
  X(87, KernelInfoGetAttribute_string, Status, (const OrtKernelInfo*, const char*, char*, size_t*)) \
  X(88, KernelContext_GetInputCount, Status, (Context, size_t*)) \
  X(89, KernelContext_GetOutputCount, Status, (Context, size_t*)) \
  X(90, KernelContext_GetInput, Status, (Context, size_t, const OrtValue**)) \
  X(91, KernelContext_GetOutput, Status, (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  X(92, ReleaseEnv, void, (OrtEnv*)) \
  X(93, ReleaseStatus, void, (OrtStatus*)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (OrtTensorTypeAndShapeInfo*)) \
  X(130, AddSessionConfigEntry, Status, (OrtSessionOptions*, const char*, const char*)) \
  X(132, ReleaseAllocator, void, (OrtAllocator*)) \
  X(163, KernelInfoGetAttributeArray_int64, Status, (const OrtKernelInfo*, const char*, int64_t*, size_t*)) \
  X(176, RegisterAllocator, Status, (OrtEnv*, OrtAllocator*)) \
  X(193, KernelContext_GetGPUComputeStream, Status, (Context, void**)) \
  X(230, KernelInfo_GetInputCount, Status, (const OrtKernelInfo*, size_t*)) \
  X(237, HasSessionConfigEntry, Status, (const OrtSessionOptions*, const char*, int*)) \
  X(274, KernelContext_ParallelFor, Status, (Context, void (*)(void*, size_t), size_t, size_t, void*)) \
  X(277, KernelContext_GetScratchBuffer, Status, (Context, const OrtMemoryInfo*, size_t, void**)) \
  X(278, KernelInfoGetAllocator, Status, (const OrtKernelInfo*, int, OrtAllocator**))

// X(name, result, parameters), for the members of OrtCustomOp after its version, in order
#define ONNXOPT_ORT_CALLBACKS(X) \
  X(CreateKernel, void*, (const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*)) \
  X(GetName, const char*, (const OrtCustomOp*)) \
  X(GetExecutionProviderType, const char*, (const OrtCustomOp*)) \
  X(GetInputType, int, (const OrtCustomOp*, size_t)) \
  X(GetInputTypeCount, size_t, (const OrtCustomOp*)) \
  X(GetOutputType, int, (const OrtCustomOp*, size_t)) \
  X(GetOutputTypeCount, size_t, (const OrtCustomOp*)) \
  X(KernelCompute, void, (void*, OrtKernelContext*)) \
  X(KernelDestroy, void, (void*)) \
  X(GetInputCharacteristic, int, (const OrtCustomOp*, size_t)) \
  X(GetOutputCharacteristic, int, (const OrtCustomOp*, size_t)) \
  X(GetInputMemoryType, int, (const OrtCustomOp*, size_t)) \
  X(GetVariadicInputMinArity, int, (const OrtCustomOp*)) \
  X(GetVariadicInputHomogeneity, int, (const OrtCustomOp*)) \
  X(GetVariadicOutputMinArity, int, (const OrtCustomOp*)) \
  X(GetVariadicOutputHomogeneity, int, (const OrtCustomOp*)) \
  X(CreateKernelV2, Status, (const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**)) \
  X(KernelComputeV2, Status, (void*, OrtKernelContext*)) \
  X(InferOutputShapeFn, Status, (const OrtCustomOp*, OrtShapeInferContext*)) \
  X(GetStartVersion, int, (const OrtCustomOp*)) \
  X(GetEndVersion, int, (const OrtCustomOp*)) \
  X(GetMayInplace, size_t, (int**, int**)) \
  X(ReleaseMayInplace, void, (int*, int*)) \
  X(GetAliasMap, size_t, (int**, int**)) \
  X(ReleaseAliasMap, void, (int*, int*))

// X(our name, value, onnxruntime's name)
#define ONNXOPT_ORT_CONSTANTS(X) \
  X(kFail, 1, ORT_FAIL) \
  X(kInvalidArgument, 2, ORT_INVALID_ARGUMENT) \
  X(kLogWarnings, 2, ORT_LOGGING_LEVEL_WARNING) \
  X(kDeviceAllocator, 0, OrtDeviceAllocator) \
  X(kRequired, 0, INPUT_OUTPUT_REQUIRED) \
  X(kOptional, 1, INPUT_OUTPUT_OPTIONAL) \
  X(kVariadic, 2, INPUT_OUTPUT_VARIADIC) \
  X(kOnDevice, 0, OrtMemTypeDefault) \
  X(kOnHost, -2, OrtMemTypeCPUInput)

// X(our name, value, end of onnxruntime's name, bytes), for the dtypes that the ops move
#define ONNXOPT_ORT_DTYPES(X) \
  X(kFloat, 1, FLOAT, 4) X(kUint8, 2, UINT8, 1) X(kInt8, 3, INT8, 1) X(kUint16, 4, UINT16, 2) \
  X(kInt16, 5, INT16, 2) X(kInt32, 6, INT32, 4) X(kInt64, 7, INT64, 8) X(kBool, 9, BOOL, 1) \
  X(kFloat16, 10, FLOAT16, 2) X(kDouble, 11, DOUBLE, 8) X(kUint32, 12, UINT32, 4) \
  X(kUint64, 13, UINT64, 8) X(kBfloat16, 16, BFLOAT16, 2) \
  X(kFloat8E4, 17, FLOAT8E4M3FN, 1) X(kFloat8E4Uz, 18, FLOAT8E4M3FNUZ, 1) \
  X(kFloat8E5, 19, FLOAT8E5M2, 1) X(kFloat8E5Uz, 20, FLOAT8E5M2FNUZ, 1)
// clang-format on

constexpr int kAnyDtype = 0;
#define X(name, value, ...) constexpr int name = value;
ONNXOPT_ORT_CONSTANTS(X)
ONNXOPT_ORT_DTYPES(X)
#undef X

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct Allocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  void* (*Reserve)(OrtAllocator*, size_t);
};

struct Api {
#define X(position, name, result, parameters) result(*name) parameters;
  ONNXOPT_ORT_SLOTS(X)
#undef X
};

struct CustomOp {
  uint32_t version;
#define X(name, result, parameters) result(*name) parameters;
  ONNXOPT_ORT_CALLBACKS(X)
#undef X
};

inline Api read_api(const OrtApi* table) {
  const auto slots = reinterpret_cast<void (*const*)()>(table);
  Api api;
#define X(position, name, ...) api.name = reinterpret_cast<decltype(api.name)>(slots[position]);
  ONNXOPT_ORT_SLOTS(X)
#undef X
  return api;
}

}  // namespace onnxopt::ort
