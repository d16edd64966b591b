# Builds levattn._native. Each switch is a define (-DNAME=...) or an environment variable:
#   LEVATTN_CUDA=AUTO|ON|OFF   build the GPU kernels if there is an nvcc or an NVIDIA driver, or
#                              fail without an nvcc, or never build them
#   LEVATTN_CUDA=WHEELS        build them with the nvcc of NVIDIA's wheels
#   LEVATTN_CUDA_ARCHITECTURES=80,90a   the GPUs to build for; 90a adds the Hopper kernels
cmake_minimum_required(VERSION 3.26)

if(NOT DEFINED LEVATTN_CUDA)
  set(LEVATTN_CUDA "$ENV{LEVATTN_CUDA}")
endif()
string(TOUPPER "${LEVATTN_CUDA}" cuda)
if(NOT cuda MATCHES "^(AUTO|ON|OFF|WHEELS|)$")
  message(FATAL_ERROR "LEVATTN_CUDA is '${LEVATTN_CUDA}'. Fix: set it to AUTO, ON, OFF or WHEELS.")
endif()

project(levattn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, os; print(v.__version__, os.path.dirname(v.__file__), sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT jaxlib jaxlib_version jaxlib_directory)

pybind11_add_module(_native NO_EXTRAS csrc/module.cc csrc/ffi/arguments.cc csrc/ffi/decode.cc)
# The bindings run once, and optimising them takes as long as compiling a kernel.
set_source_files_properties(csrc/module.cc PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_directory}/include")
target_compile_definitions(_native PRIVATE LEVATTN_JAXLIB="${jaxlib_version}")
install(TARGETS _native LIBRARY DESTINATION levattn)

include(csrc/cpu/kernels.cmake)

if(NOT cuda STREQUAL "OFF")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
    OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_program(own_nvcc nvcc NO_CACHE NO_CMAKE_PATH NO_CMAKE_SYSTEM_PATH)
  if(cuda STREQUAL "WHEELS" OR NOT (own_nvcc OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX}))
    include(csrc/cuda/nvcc_wheel.cmake)
  endif()
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again: nvcc may have been installed since
  endif()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    include(csrc/cuda/kernels.cmake)
  elseif(cuda STREQUAL "ON")
    message(FATAL_ERROR "LEVATTN_CUDA is ON, but no working nvcc was found. "
                        "Fix: put nvcc on PATH, name it in CUDACXX, or set LEVATTN_CUDA=WHEELS.")
  else()
    message(WARNING "No working nvcc was found, so levattn is built without its GPU kernels.")
  endif()
endif()
