cmake_minimum_required(VERSION 3.24)
project(jaxkv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(JAXKV_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (on Linux), ON or OFF")
set(JAXKV_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to build for; see cmake/architectures.cmake")
option(JAXKV_SANITIZE "Build the CPU back end with AddressSanitizer and UBSan" OFF)

if(NOT JAXKV_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "JAXKV_CUDA must be AUTO, ON or OFF, got '${JAXKV_CUDA}'")
endif()

# The last component is set only if `wheel.py-api` asks for the stable ABI, as `make wheel` does.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# The folder of a build requirement, or an empty string.
function(python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import ${name} as p; print(list(p.__path__)[0], end='')"
    OUTPUT_VARIABLE folder ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

include(cmake/ffi_headers.cmake)
file(GLOB HANDLERS CONFIGURE_DEPENDS cc/xla/*.cc cc/*/handler.cc)

function(add_backend name)
  nanobind_add_module(_${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${HANDLERS} ${ARGN})
  target_include_directories(_${name} PRIVATE cc)
  target_include_directories(_${name} SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
  target_compile_definitions(_${name} PRIVATE
    JAXKV_MODULE=_${name} JAXKV_VERSION="${SKBUILD_PROJECT_VERSION}")
  # A fused multiply-add would round differently from the GPU's kernels.
  target_compile_options(_${name} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Werror=switch -ffp-contract=off>)
  install(TARGETS _${name} LIBRARY DESTINATION jaxkv)
endfunction()

file(GLOB LOOPS CONFIGURE_DEPENDS cc/*/cpu.cc)
add_backend(cpu ${LOOPS})
if(JAXKV_SANITIZE)
  target_compile_options(_cpu PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_cpu PRIVATE -fsanitize=address,undefined)
endif()

if(JAXKV_CUDA STREQUAL "ON" OR (JAXKV_CUDA STREQUAL "AUTO" AND CMAKE_SYSTEM_NAME STREQUAL "Linux"))
  # The compiler comes from PyPI unless CUDACXX names another. Its libraries are not where nvcc
  # looks for them.
  python_package(nvidia.cu13 TOOLKIT)
  if(NOT DEFINED ENV{CUDACXX} AND EXISTS "${TOOLKIT}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER ${TOOLKIT}/bin/nvcc)
    string(APPEND CMAKE_CUDA_FLAGS " -L${TOOLKIT}/lib")
  endif()
  enable_language(CUDA)
  include(cmake/architectures.cmake)
  set(CMAKE_CUDA_ARCHITECTURES ${JAXKV_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

  file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS cc/*.cu)
  set(HOPPER_KERNELS ${KERNELS})
  list(FILTER HOPPER_KERNELS INCLUDE REGEX "/sm90/[^/]*$")
  list(REMOVE_ITEM KERNELS ${HOPPER_KERNELS})
  add_backend(cuda ${KERNELS})
  string(REPLACE ";" " " architectures "${JAXKV_CUDA_ARCHITECTURES}")
  target_compile_definitions(_cuda PRIVATE JAXKV_CUDA_ARCHITECTURES="${architectures}")
  # Keep the static CUDA runtime's symbols apart from JAX's own copy.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

  # `wgmma` needs sm_90a, whose code runs on no other chip. It is chosen at run time.
  if(JAXKV_CUDA_ARCHITECTURES MATCHES "(^|;)90")
    python_package(cutlass_library CUTLASS)
    find_path(CUTLASS_INCLUDE_DIR cute/config.hpp PATHS ${CUTLASS}/source/include NO_CACHE REQUIRED)
    add_library(hopper OBJECT ${HOPPER_KERNELS})
    set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
    target_include_directories(hopper PRIVATE cc)
    target_include_directories(hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    target_compile_options(hopper PRIVATE --expt-relaxed-constexpr)
    target_link_libraries(_cuda PRIVATE hopper)
    target_compile_definitions(_cuda PRIVATE JAXKV_HOPPER)
  endif()
endif()
