# The checks of the op library. None needs Python; the library itself is built by CMakeLists.txt.
NVCC ?= nvcc
# Without a GPU to ask, the oldest that we support.
ARCH ?= $(shell nvidia-smi >/dev/null 2>&1 && echo native || echo sm_75)
OUT := ../build/customops
# The folder that holds onnxruntime_c_api.h. By default it is fetched from conda-forge.
ORT_INCLUDE ?= $(OUT)/onnxruntime/include/onnxruntime/core/session

HEADERS := $(wildcard src/*.h src/*.cuh check/*.h check/*.cuh emulation/*.h) Makefile
CORE := src/bag_cpu.cc src/cpu.cc src/faults.cc src/cuda.cu
VARIANTS := src/bag_avx2.cc src/bag_avx512.cc src/bag_neon.cc src/bag_portable.cc
# For the builds in which the CPU's speed does not matter.
QUICK_VARIANTS := $(VARIANTS:src/%.cc=$(OUT)/%.o)
WARNINGS := -Wall -Wextra -Werror
EMULATE := $(CXX) -std=c++20 -pthread $(WARNINGS) -Wno-unknown-pragmas \
	-fno-strict-aliasing -Isrc -Iemulation -x c++ emulation/cuda_runtime.cc $(CORE)
SANITIZE_asan := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE_tsan := -fsanitize=thread

.PHONY: test abi asan tsan pool emulated gpu-check

test: abi asan tsan pool $(OUT)/gpu_check

abi: $(ORT_INCLUDE)
	$(CXX) -std=c++17 -fsyntax-only -Wno-ignored-attributes -Isrc -isystem $< check/abi.cc

asan: $(OUT)/gpu_check_asan
	$< 150

# Older runtimes of this sanitizer cannot start under wide address randomization.
tsan: $(OUT)/gpu_check_tsan
	$(shell setarch -R true 2>/dev/null && echo setarch -R) $< 30 --no-timing

pool: $(OUT)/page_pool
	$<

emulated: $(OUT)/libonnxopt_emulated.so

gpu-check: $(OUT)/gpu_check
	$<

$(QUICK_VARIANTS): $(OUT)/%.o: src/%.cc $(HEADERS) | $(OUT)
	$(CXX) -std=c++17 -Og -fPIC -fvisibility=hidden $(WARNINGS) -DONNXOPT_QUICK_BUILD -c $< -o $@

$(OUT)/gpu_check: check/gpu_check.cu $(CORE) $(QUICK_VARIANTS) $(HEADERS) | $(OUT)
	$(NVCC) -std=c++17 -O3 -lineinfo -Werror all-warnings -arch=$(ARCH) -Isrc $< $(CORE) \
		$(QUICK_VARIANTS) -o $@

$(OUT)/gpu_check_%: check/gpu_check.cu emulation/cuda_runtime.cc $(CORE) $(VARIANTS) $(HEADERS) | $(OUT)
	$(EMULATE) -O1 -g $(SANITIZE_$*) -DONNXOPT_QUICK_BUILD $(VARIANTS) $< -o $@

$(OUT)/page_pool: check/page_pool.cc src/page_pool.cc $(HEADERS) | $(OUT)
	$(CXX) -std=c++17 -O2 -pthread $(WARNINGS) -Isrc $< src/page_pool.cc -o $@

$(OUT)/libonnxopt_emulated.so: $(wildcard src/*.cc src/*.cu emulation/*.cc) $(QUICK_VARIANTS) \
		$(HEADERS) | $(OUT)
	$(EMULATE) -O2 -shared -fPIC -fvisibility=hidden -Wl,-z,nodelete -DONNXOPT_EMULATED= \
		-DONNXOPT_CUDA_TARGETS='"emulated"' src/library.cc src/ort_bag.cc src/ort_call.cc \
		src/ort_kernel.cc -x none $(QUICK_VARIANTS) -o $@

$(OUT)/onnxruntime/include/onnxruntime/core/session:
	micromamba create --quiet --yes --no-deps -p $(abspath $(OUT))/onnxruntime -c conda-forge onnxruntime-cpp

$(OUT):
	mkdir -p $@
