cmake_minimum_required(VERSION 3.24)
project(minbert_fast LANGUAGES CXX)

option(MINBERT_CUDA "Build the CUDA optimizer when nvcc is found" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

function(add_native_library name)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE csrc)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so")
  install(TARGETS ${name} DESTINATION minbert_fast/lib)
endfunction()

# One library for each instruction set: in a single one, the linker could hand a function's
# AVX-512 copy to a processor without it.
function(add_cpu_library isa)
  add_native_library(cpu_${isa} csrc/cpu/activation.cpp csrc/cpu/adamw.cpp csrc/cpu/attention.cpp
                     csrc/cpu/layer_norm.cpp csrc/cpu/rotary.cpp csrc/cpu/runtime.cpp)
  target_compile_options(cpu_${isa} PRIVATE -Wall -fno-math-errno -ffp-contract=fast ${ARGN})
  # Lets GCC take the tests of an array's type out of the kernels' long loops.
  target_compile_options(cpu_${isa} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=1000>")
endfunction()

# And one for each unit that multiplies matrices, if the compiler knows its instructions.
include(CheckCXXCompilerFlag)
function(add_product_library precision unit)
  set(name product_${precision}_${unit})
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" COMPILES_${name})
  if(NOT COMPILES_${name})
    return()
  endif()
  add_native_library(${name} csrc/product/product.cpp csrc/product/activation.cpp
                     csrc/frozen/layer.cpp csrc/cpu/runtime.cpp)
  string(TOUPPER ${precision} macro)
  target_compile_definitions(${name} PRIVATE MINBERT_${macro})
  # Without fused multiply-adds, int8 gives the bits that its PyTorch reference gives.
  target_compile_options(${name} PRIVATE -Wall -fno-math-errno ${ARGN}
    -ffp-contract=$<IF:$<STREQUAL:${precision},int8>,off,fast>)
endfunction()

# GCC interleaves independent chains of arithmetic only when asked. It saves GELU a fifth.
set_source_files_properties(csrc/cpu/activation.cpp csrc/product/activation.cpp PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=fast;$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>")

add_cpu_library(portable)
target_sources(cpu_portable PRIVATE csrc/cpu/features.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_cpu_library(avx2 ${avx2})
  add_cpu_library(avx512 ${avx512})
  add_product_library(fp32 avx2 ${avx2})
  add_product_library(fp32 avx512 ${avx512})
  add_product_library(bf16 avx512 ${avx512} -mavx512bf16)
  add_product_library(bf16 amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  add_product_library(int8 avx2 ${avx2})
  add_product_library(int8 avx_vnni ${avx2} -mavxvnni)
  add_product_library(int8 avx512 ${avx512})
  add_product_library(int8 avx512_vnni ${avx512} -mavx512vnni)
  add_product_library(int8 amx ${avx512} -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_product_library(int8 arm_dot -march=armv8.2-a+dotprod)
endif()

if(MINBERT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MINBERT_CUDA AND CMAKE_CUDA_COMPILER)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    enable_language(CUDA)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual)  # This PTX serves every card from Turing on.
    enable_language(CUDA)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 80-real)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 90-real)
    endif()
  endif()
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # An nvcc may be too old for the source, or for the C++ compiler. That must not stop the install.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.0)
    set(CMAKE_CUDA_STANDARD 17)
    file(WRITE ${CMAKE_BINARY_DIR}/main.cu "int main() {}\n")
    try_compile(COMPILES_cuda ${CMAKE_BINARY_DIR}/try-cuda
                SOURCES ${CMAKE_SOURCE_DIR}/csrc/cuda/adamw.cu ${CMAKE_BINARY_DIR}/main.cu
                CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${CMAKE_SOURCE_DIR}/csrc
                OUTPUT_VARIABLE complaint)
  endif()
  if(NOT COMPILES_cuda)
    message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} does not compile adamw.cu. ${complaint}")
  endif()
endif()
if(COMPILES_cuda)
  add_native_library(cuda csrc/cuda/adamw.cu)
else()
  message(STATUS "No nvcc compiles the CUDA optimizer, so on a GPU FusedAdamW will use Triton")
endif()
