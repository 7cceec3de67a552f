# The op library that `pip install .` builds. The checks are built by the Makefile beside this.
cmake_minimum_required(VERSION 3.24)
project(onnxopt_ops LANGUAGES NONE)

set(ONNXOPT_CUDA AUTO CACHE STRING "AUTO: where nvcc works; ON: fail without it; OFF: never")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER AND NOT ONNXOPT_CUDA STREQUAL "ON")
  message(WARNING "No C++ compiler was found, so the jagged ops will run as standard ops.")
  return()
endif()
enable_language(CXX)

add_library(onnxopt_ops MODULE
  src/bag/avx2.cc src/bag/avx512.cc src/bag/neon.cc src/bag/portable.cc
  src/bag/cpu.cc src/bag/faults.cc src/permute/cpu.cc src/permute/faults.cc
  src/ort/bag.cc src/ort/call.cc src/ort/library.cc src/ort/permute.cc)
target_include_directories(onnxopt_ops PRIVATE src)
set_target_properties(onnxopt_ops PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(onnxopt_ops PRIVATE src/allocator/guard.cc src/allocator/page_pool.cc
                 src/allocator/workers.cc src/ort/allocator.cc)
  # Our cudart stays apart from onnxruntime's, and our one op domain is never unloaded.
  target_link_options(onnxopt_ops PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:-z,nodelete")
endif()
install(TARGETS onnxopt_ops LIBRARY DESTINATION onnxopt/runtime)

if(NOT ONNXOPT_CUDA)
  return()
endif()
if(NOT DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  find_program(NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NVCC)
    set(ENV{CUDACXX} "${NVCC}")
  endif()
endif()
check_language(CUDA)
set(codes "")
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE codes ERROR_QUIET)
endif()
if(NOT codes MATCHES "sm_90")  # which came with CUDA 11.8, as did cudaLaunchKernelEx
  if(ONNXOPT_CUDA STREQUAL "ON")
    message(FATAL_ERROR "ONNXOPT_CUDA is ON, but no working nvcc of CUDA 11.8 or newer was found.")
  endif()
  message(STATUS "No working nvcc of CUDA 11.8 or newer was found: building for the CPU alone.")
  return()
endif()

# Code for sm_X0 runs on every GPU of that generation, and PTX on those still to come.
string(REGEX MATCHALL "[0-9]+" codes "${codes}")
list(FILTER codes INCLUDE REGEX "^(75|[89]0|1[0-9]0)$")
list(SORT codes COMPARE NATURAL)
list(GET codes -1 newest)
list(TRANSFORM codes APPEND "-real" OUTPUT_VARIABLE architectures)
list(APPEND architectures "${newest}-virtual")
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
enable_language(CUDA)

list(JOIN codes " sm_" targets)
set_property(TARGET onnxopt_ops PROPERTY CUDA_ARCHITECTURES ${architectures})
target_sources(onnxopt_ops PRIVATE src/cuda.cu)
target_compile_options(onnxopt_ops PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
target_compile_definitions(onnxopt_ops PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:ONNXOPT_CUDA_TARGETS="sm_${targets} compute_${newest}">)
