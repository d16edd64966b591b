# Makes the build use the nvcc of NVIDIA's wheels. pyproject.toml includes this file, and adds the
# wheels to the build's requirements, when LEVATTN_NVCC is "pip".
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
  OUTPUT_VARIABLE cuda_home OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${cuda_home}/bin/nvcc")
  message(FATAL_ERROR "LEVATTN_NVCC is 'pip', but the build cannot see the nvidia-cuda-nvcc wheel. "
                      "Fix: leave build isolation on, or install the wheels that pyproject.toml lists.")
endif()

set(CMAKE_CUDA_COMPILER "${cuda_home}/bin/nvcc" CACHE FILEPATH "" FORCE)
# nvcc looks for its libraries in lib64, and the wheels put them in lib.
string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${cuda_home}/lib")
