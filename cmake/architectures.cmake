# Turns JAXKV_CUDA_ARCHITECTURES into a list of numbers. nvcc's own `all` and `all-major` include
# GPUs before sm_80, which the kernels do not serve, and its `native` builds for one of those on a
# machine without a GPU.
set(given "${JAXKV_CUDA_ARCHITECTURES}")
set(served "^([89]|1[0-9])[0-9]([^0-9]|$)")
set(detected "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
list(FILTER detected INCLUDE REGEX "${served}")
if(given STREQUAL "native" AND detected)
  set(JAXKV_CUDA_ARCHITECTURES ${detected})
elseif(given MATCHES "^all(-major)?$")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(FILTER known INCLUDE REGEX "${served}")
  if(given STREQUAL "all-major")
    list(FILTER known INCLUDE REGEX "0$")
  endif()
  list(SORT known COMPARE NATURAL)
  list(POP_BACK known newest)  # which also gets PTX
  list(TRANSFORM known APPEND "-real")
  set(JAXKV_CUDA_ARCHITECTURES ${known} ${newest})
elseif(given MATCHES "^(native)?$")
  if(given)
    message(WARNING "JAXKV_CUDA_ARCHITECTURES is native, but there is no GPU of compute capability "
                    "8.0 or newer; using the default")
  endif()
  # sm_80's code also runs on 86 and 87. The PTX serves GPUs that are newer than this list.
  set(JAXKV_CUDA_ARCHITECTURES 80-real 89-real 90 100-real 120-real)
endif()
message(STATUS "CUDA architectures: ${JAXKV_CUDA_ARCHITECTURES}")
