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
  add_native_library(cpu_${isa} csrc/cpu/adamw.cpp csrc/cpu/attention.cpp csrc/cpu/gelu.cpp
                     csrc/cpu/layer_norm.cpp csrc/cpu/runtime.cpp)
  target_compile_options(cpu_${isa} PRIVATE -Wall -fno-math-errno -ffp-contract=fast ${ARGN})
  # Lets GCC take the tests of an array's type out of the kernels' long loops.
  target_compile_options(cpu_${isa} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=1000>")
endfunction()

# GCC interleaves independent chains of arithmetic only when asked. It saves GELU a fifth.
set_source_files_properties(csrc/cpu/gelu.cpp PROPERTIES COMPILE_OPTIONS
                            $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>)

add_cpu_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(product_sources csrc/cpu/peak.cpp csrc/cpu/product.cpp)
  add_cpu_library(avx2 -mavx2 -mfma)
  target_sources(cpu_avx2 PRIVATE ${product_sources})
  add_cpu_library(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 COMPILER_HAS_AVX512_BF16)
  if(COMPILER_HAS_AVX512_BF16)
    # Only these files, which Python calls only on a processor that has the instructions.
    set_source_files_properties(${product_sources} PROPERTIES COMPILE_OPTIONS
                                $<$<STREQUAL:$<TARGET_PROPERTY:NAME>,cpu_avx512>:-mavx512bf16>)
    target_sources(cpu_avx512 PRIVATE ${product_sources})
  endif()
endif()

if(MINBERT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MINBERT_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The PTX serves every other card from Turing on.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  add_native_library(cuda csrc/cuda/adamw.cu)
else()
  message(STATUS "Without CUDA: on a GPU, FusedAdamW will use torch's fused kernel")
endif()
