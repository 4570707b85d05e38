# Sets XLA_INCLUDE_DIR. XLA refuses handlers built with newer FFI headers than its own, so the headers
# are those of the oldest supported jaxlib. That is a build requirement up to Python 3.14. It has no
# wheel for later Pythons, but its headers are the same in every wheel, so pip unpacks an older one.
python_package(jaxlib JAXLIB)
if(NOT JAXLIB)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --no-compile --upgrade
            --python-version 3.12 --target ${CMAKE_BINARY_DIR}/headers jaxlib==0.10.0
    COMMAND_ERROR_IS_FATAL ANY)
  set(JAXLIB ${CMAKE_BINARY_DIR}/headers/jaxlib)
endif()
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h PATHS ${JAXLIB}/include NO_DEFAULT_PATH NO_CACHE REQUIRED)
