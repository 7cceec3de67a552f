#include "cuda_device.cuh"

namespace onnxopt {

void run_on_cuda(const Request& request, Caller& caller) {
  Cuda cuda(caller);
  run_steps(cuda, request, caller);
}

}  // namespace onnxopt
