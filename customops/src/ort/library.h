// What the library's entry points share.
#pragma once

#include "ort/api.h"

#ifdef _WIN32
#define ONNXOPT_EXPORT extern "C" __declspec(dllexport)
#else
#define ONNXOPT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace onnxopt {

// That of the onnxruntime which has registered the library; null until one has.
const ort::Api* registered_api();

}  // namespace onnxopt
