// The entry points, and the kernels that they register for domain ai.onnxopt, version 1.
#include "ort/library.h"

#include <atomic>
#include <deque>
#include <string>

#include "bag/cpu.h"
#include "ort/bag.h"
#include "ort/call.h"
#include "ort/permute.h"

namespace onnxopt {
namespace {

constexpr Signature kReorderOps[] = {
    {"JaggedPermute", false, 7, 4, 5, 6},
    {"KeyedJaggedIndexSelect", true, 5, -1, 4, -1},
};

struct Provider {
  const char* name;
  bool on_cuda;
};

constexpr Provider kProviders[] = {
#if defined(ONNXOPT_EMULATED)
    {"CPUExecutionProvider", true},
#elif defined(ONNXOPT_CUDA_TARGETS)
    {"CPUExecutionProvider", false},
    {"CUDAExecutionProvider", true},
#else
    {"CPUExecutionProvider", false},
#endif
};

#define X(name, ...) ort::name,
constexpr int kDtypes[] = {ONNXOPT_ORT_DTYPES(X)};
#undef X
constexpr int kIntegers[] = {ort::kInt32, ort::kInt64};

template <class Body>
ort::Status guarded(const ort::Api& api, const char* who, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const int code = dynamic_cast<const BadData*>(&error) ? ort::kInvalidArgument : ort::kFail;
    return api.CreateStatus(code, (std::string(who) + ": " + error.what()).c_str());
  }
}

// An op on one provider, for one combination of dtypes. `Self` is the class that derives from it.
// Its `read_options` reads what a node needs, and `run` takes that in each call.
template <class Self>
struct Kernel : ort::CustomOp {
  Kernel(const ort::Api& api, const char* name, Provider provider)
      : ort::CustomOp{}, api(api), name(name), provider(provider) {
    version = ort::kApiVersion;
    GetName = [](Op k) { return of(k).name; };
    GetExecutionProviderType = [](Op k) { return of(k).provider.name; };
    GetStartVersion = [](Op) { return 1; };
    GetInputType = [](Op k, size_t i) { return of(k).dtypes[i]; };
    // An op may replace these.
    GetInputCharacteristic = [](Op, size_t i) { return presence(i); };
    GetInputTypeCount = [](Op k) { return std::size(of(k).dtypes); };
    GetInputMemoryType = [](Op, size_t) { return ort::kOnDevice; };
    GetOutputTypeCount = [](Op) { return size_t{1}; };
    GetOutputCharacteristic = [](Op, size_t) { return ort::kRequired; };

    struct Node {
      const Self& kernel;
      Placement placement;
      decltype(std::declval<Self>().read_options(nullptr)) options;
    };
    CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** node) {
      const Self& k = of(op);
      return guarded(k.api, k.name, [&] {
        *node = new Node{k, {k.api, k.provider.on_cuda, info}, k.read_options(info)};
      });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const Node& node = *static_cast<const Node*>(state);
      return guarded(node.kernel.api, node.kernel.name,
                     [&] { Self::run(node.placement, node.options, context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
    // No InferOutputShapeFn: it cannot say "unknown", and both -1 and a shared symbol mislead
    // onnxruntime. The optimizer writes the shapes into the model instead.
  }

  using Op = const OrtCustomOp*;
  static const Self& of(Op k) {
    return *static_cast<const Self*>(reinterpret_cast<const ort::CustomOp*>(k));
  }
  // Unless an op says otherwise, the optional inputs are `weights` and those after it.
  static int presence(size_t input) { return input < kWeights ? ort::kRequired : ort::kOptional; }

  const ort::Api& api;
  const char* const name;
  const Provider provider;
};

// onnxruntime lets only one input have an open dtype. That is `values`, and there is a kernel for
// each combination of the others.
struct ReorderKernel : Kernel<ReorderKernel> {
  ReorderKernel(const ort::Api& api, const Signature& op, Provider provider, int indices,
                int lengths, int weights, int batch_sizes)
      : Kernel(api, op.name, provider),
        op(op),
        dtypes{indices, lengths, ort::kAnyDtype, weights, ort::kInt64, ort::kInt64, ort::kInt64} {
    if (op.batch_sizes >= 0) dtypes[op.batch_sizes] = batch_sizes;
    GetInputTypeCount = [](Op k) { return size_t(of(k).op.input_count); };
    GetInputMemoryType = [](Op k, size_t i) {
      return int(i) >= of(k).op.total ? ort::kOnHost : ort::kOnDevice;
    };
    GetOutputTypeCount = [](Op) { return size_t{kOutputCount}; };
    GetOutputType = [](Op k, size_t i) { return of(k).dtypes[kLengths + i]; };
    GetOutputCharacteristic = [](Op, size_t i) { return presence(kLengths + i); };
  }

  const Signature& read_options(const OrtKernelInfo*) const { return op; }
  static constexpr auto run = compute_reorder;

  const Signature& op;
  int dtypes[7];
};

struct BagKernel : Kernel<BagKernel> {
  BagKernel(const ort::Api& api, Provider provider, int table, int indices, int offsets)
      : Kernel(api, "EmbeddingBag", provider), dtypes{table, indices, offsets, table} {
    GetOutputType = [](Op k, size_t) { return of(k).dtypes[0]; };
  }

  BagOptions read_options(const OrtKernelInfo* info) const { return read_bag_options(api, info); }
  static constexpr auto run = compute_bags;

  int dtypes[4];
};

// The tables are one variadic input of open and mixed dtypes, which each call checks.
struct BatchKernel : Kernel<BatchKernel> {
  BatchKernel(const ort::Api& api, Provider provider, int indices, int offsets)
      : Kernel(api, "BatchedEmbeddingBag", provider),
        dtypes{indices, offsets, ort::kFloat, ort::kAnyDtype} {
    GetInputCharacteristic = [](Op, size_t i) {
      return i == kFirstTable ? ort::kVariadic : i == 2 ? ort::kOptional : ort::kRequired;
    };
    GetVariadicInputMinArity = [](Op) { return 1; };
    GetVariadicInputHomogeneity = [](Op) { return 0; };
    GetOutputType = [](Op, size_t) { return ort::kFloat; };
  }

  BatchOptions read_options(const OrtKernelInfo* info) const {
    return read_batch_options(api, info);
  }
  static constexpr auto run = compute_batch;

  int dtypes[kFirstTable + 1];
};

struct Domain {
  explicit Domain(const ort::Api& table) : api(table) {
    check(api, api.CreateCustomOpDomain("ai.onnxopt", &handle));
    for (const Provider& provider : kProviders) {
      for (const Signature& op : kReorderOps) add_reorder_kernels(op, provider);
      add_bag_kernels(provider);
    }
  }

  void add_reorder_kernels(const Signature& op, Provider provider) {
    for (const int weights : kDtypes) {
      for (const int indices : kIntegers) {
        for (const int lengths : kIntegers) {
          for (const int batch_sizes : kIntegers) {
            add(reorder_kernels.emplace_back(api, op, provider, indices, lengths, weights,
                                             batch_sizes));
            if (op.batch_sizes < 0) break;
          }
        }
      }
    }
  }

  void add_bag_kernels(Provider provider) {
    for (const int indices : kIntegers) {
      for (const int offsets : kIntegers) {
        add(batch_kernels.emplace_back(api, provider, indices, offsets));
        for (const int table : {ort::kFloat, ort::kFloat16})
          add(bag_kernels.emplace_back(api, provider, table, indices, offsets));
      }
    }
  }

  void add(const ort::CustomOp& kernel) {
    check(api, api.CustomOpDomain_Add(handle, reinterpret_cast<const OrtCustomOp*>(&kernel)));
  }

  const ort::Api api;
  OrtCustomOpDomain* handle = nullptr;
  std::deque<ReorderKernel> reorder_kernels;
  std::deque<BagKernel> bag_kernels;
  std::deque<BatchKernel> batch_kernels;
};

std::atomic<const ort::Api*> the_api = nullptr;

}  // namespace

const ort::Api* registered_api() { return the_api; }

}  // namespace onnxopt

// What `register_custom_ops_library` calls.
ONNXOPT_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                            const onnxopt::ort::ApiBase* base) {
  using namespace onnxopt;
  const OrtApi* table = base->GetApi(ort::kApiVersion);
  if (!table) {  // CreateStatus is the first slot of every version
    const auto create = *reinterpret_cast<const decltype(ort::Api::CreateStatus)*>(base->GetApi(1));
    return create(ort::kFail, "onnxopt's op library needs onnxruntime 1.18 or newer");
  }
  const ort::Api api = ort::read_api(table);
  return guarded(api, "onnxopt", [&] {
    // Never freed: it must outlive every session, and onnxruntime may be gone by our own exit.
    static const Domain* domain = new Domain(api);
    the_api = &domain->api;
    // onnxruntime refuses options that have a domain twice.
    constexpr const char* kMark = "onnxopt.library_registered";
    int registered = 0;
    check(api, api.HasSessionConfigEntry(options, kMark, &registered));
    if (registered) return;
    check(api, api.AddCustomOpDomain(options, domain->handle));
    check(api, api.AddSessionConfigEntry(options, kMark, "1"));
  });
}

// For `onnxopt doctor`: the GPU architectures that were compiled, or "" without CUDA.
ONNXOPT_EXPORT const char* OnnxoptCudaTargets() {
#ifdef ONNXOPT_CUDA_TARGETS
  return ONNXOPT_CUDA_TARGETS;
#else
  return "";
#endif
}

// For `onnxopt doctor`: the instruction set that the bags use on this CPU.
ONNXOPT_EXPORT const char* OnnxoptCpuVariant() { return onnxopt::best_cpu_variant().name; }
