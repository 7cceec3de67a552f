// Checks the CUDA kernels against the CPU's, then times them: gpu_check [CASES] [--no-timing]
//
// It needs no onnxruntime and no Python. Built over the emulation, it is what the sanitizers run.
#include <cstdio>

#include "bag_check.cuh"
#include "permute_check.cuh"
#include "support.cuh"

namespace onnxopt::check {
namespace {

void run(int cases, bool timing) {
  int device = 0;
  cudaDeviceProp properties{};
  ONNXOPT_CUDA(cudaGetDevice(&device));
  ONNXOPT_CUDA(cudaGetDeviceProperties(&properties, device));
  ONNXOPT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (int seed = 0; seed < cases; ++seed) {
    try {
      check_permute_case(seed);
      if (seed % 2 == 0) check_bag_case(seed / 2);
    } catch (const std::runtime_error& error) {
      require(false, "case " + std::to_string(seed) + ": " + error.what());
    }
  }
  if (!kEmulated || cases >= 100) check_long_scans();
  check_bag_widths();
  check_replay_of_many_tables();
  check_every_half();
  if (!kEmulated) check_past_int32();
  std::printf("%d cases agree with the CPU on %s\n", cases, properties.name);
  std::printf("The bags' CPU variants agree:");
  for (const CpuVariant* variant : cpu_variants()) std::printf(" %s", variant->name);
  std::printf("\n");
  if (timing) time_exported_forms();
  if (timing) time_permute_workloads();
  if (timing) time_bag_workloads();
}

}  // namespace
}  // namespace onnxopt::check

int main(int count, char** arguments) {
  int cases = 1000;
  bool timing = true;
  for (int i = 1; i < count; ++i) {
    if (arguments[i] == std::string("--no-timing")) {
      timing = false;
    } else if (std::sscanf(arguments[i], "%d", &cases) != 1) {
      std::fputs("usage: gpu_check [CASES] [--no-timing]\n", stderr);
      return 2;
    }
  }
  try {
    onnxopt::check::run(cases, timing);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
  }
}
