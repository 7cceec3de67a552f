# The checks of the op library. None needs Python; the library itself is built by CMakeLists.txt.
NVCC ?= nvcc
# Without a GPU to ask, the oldest that we support.
ARCH ?= $(shell nvidia-smi >/dev/null 2>&1 && echo native || echo sm_75)
OUT := ../build/customops
# The folder that holds onnxruntime_c_api.h. By default it is fetched from conda-forge.
ORT_INCLUDE ?= $(OUT)/onnxruntime/include/onnxruntime/core/session

HEADERS := $(wildcard src/*/*.h src/*/*.cuh check/*.h check/*.cuh emulation/*.h) Makefile
CORE := src/bag/cpu.cc src/bag/faults.cc src/permute/cpu.cc src/permute/faults.cc src/cuda.cu
BINDINGS := src/ort/bag.cc src/ort/call.cc src/ort/library.cc src/ort/permute.cc
VARIANTS := src/bag/avx512.cc src/bag/avx2.cc src/bag/neon.cc src/bag/portable.cc
WARNINGS := -Wall -Wextra -Werror
EMULATED := emulation/cuda_runtime.cc $(CORE)
EMULATE = $(CXX) -std=c++20 -pthread $(WARNINGS) -Wno-unknown-pragmas -fno-strict-aliasing \
	-Isrc -Iemulation
FLAGS_asan := -g -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS_tsan := -g -fsanitize=thread
FLAGS_arm := -static

.PRECIOUS: $(OUT)/variants_%.o
.PHONY: test abi asan tsan pool other-cpus emulated gpu-check

# Building takes as long as running, and only the runs need the machine to themselves.
test:
	$(MAKE) -j2 $(addprefix $(OUT)/,gpu_check_asan gpu_check_tsan gpu_check page_pool)
	$(MAKE) abi asan tsan pool

abi: $(ORT_INCLUDE)
	$(CXX) -std=c++17 -fsyntax-only -Wno-ignored-attributes -Isrc -isystem $< check/abi.cc

asan: $(OUT)/gpu_check_asan
	$< 150

# Older runtimes of this sanitizer cannot start under wide address randomization.
tsan: $(OUT)/gpu_check_tsan
	$(shell setarch -R true 2>/dev/null && echo setarch -R) $< 30 --no-timing

pool: $(OUT)/page_pool
	$<

# On x86-64, with qemu-user and a cross compiler: NEON, and a CPU without AVX. The variants are built
# without inlining and linked with the widest first, so a function that leaked would be called.
other-cpus: $(OUT)/gpu_check_arm $(OUT)/gpu_check_plain
	qemu-aarch64 $(OUT)/gpu_check_arm 30 --no-timing
	qemu-x86_64 -cpu Nehalem $(OUT)/gpu_check_plain 5 --no-timing

emulated: $(OUT)/libonnxopt_emulated.so

gpu-check: $(OUT)/gpu_check
	$<

# Their hundreds of loops would take most of the build to optimize, and no check times them.
$(OUT)/variants_%.o: $(VARIANTS) $(HEADERS) | $(OUT)
	$(CXX) -std=c++17 -O0 -fPIC -fvisibility=hidden $(WARNINGS) $(FLAGS_$*) -Isrc -r -nostdlib \
		$(VARIANTS) -o $@

$(OUT)/gpu_check: check/gpu_check.cu $(CORE) $(OUT)/variants_plain.o $(HEADERS) | $(OUT)
	$(NVCC) -std=c++17 -O3 -lineinfo -Werror all-warnings -arch=$(ARCH) -Isrc $< $(CORE) \
		$(OUT)/variants_plain.o -o $@

$(OUT)/gpu_check_arm $(OUT)/variants_arm.o: CXX := aarch64-linux-gnu-g++
$(OUT)/gpu_check_%: $(OUT)/variants_%.o $(EMULATED) check/gpu_check.cu $(HEADERS) | $(OUT)
	$(EMULATE) -O1 $(FLAGS_$*) $< -x c++ $(EMULATED) check/gpu_check.cu -o $@

$(OUT)/page_pool: check/page_pool.cc src/allocator/page_pool.cc src/allocator/workers.cc $(HEADERS) | $(OUT)
	$(CXX) -std=c++17 -O2 -pthread $(WARNINGS) -Isrc $(filter %.cc,$^) -o $@

$(OUT)/libonnxopt_emulated.so: $(OUT)/variants_plain.o $(EMULATED) $(BINDINGS) $(HEADERS) | $(OUT)
	$(EMULATE) -O2 -shared -fPIC -fvisibility=hidden -Wl,-z,nodelete -DONNXOPT_EMULATED= \
		-DONNXOPT_CUDA_TARGETS='"emulated"' $< -x c++ $(EMULATED) $(BINDINGS) -o $@

$(OUT)/onnxruntime/include/onnxruntime/core/session:
	micromamba create --quiet --yes --no-deps -p $(abspath $(OUT))/onnxruntime -c conda-forge onnxruntime-cpp

$(OUT):
	mkdir -p $@
