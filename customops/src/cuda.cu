// The one file that nvcc compiles, so the ops share one copy of the kernels in common/.
#include "bag/cuda.cuh"
#include "permute/cuda.cuh"

namespace onnxopt {

void reorder_on_cuda(const Request& request, Caller& caller) { CudaReorder(caller).run(request); }

void pool_on_cuda(const Batch& batch, Resources& resources) { CudaBags(resources).pool(batch); }

}  // namespace onnxopt
