# Takes nvcc from NVIDIA's wheels, if build_backend/ has added them to the build's requirements.
find_program(wheel_nvcc nvcc PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin
             NO_DEFAULT_PATH NO_CACHE)
if(NOT wheel_nvcc AND NOT cuda STREQUAL "WHEELS")
  return()
elseif(NOT wheel_nvcc)
  message(FATAL_ERROR "LEVATTN_CUDA is WHEELS, but nvidia-cuda-nvcc is not installed. "
                      "Fix: build without --no-build-isolation, which installs it.")
endif()
set(CMAKE_CUDA_COMPILER "${wheel_nvcc}" CACHE FILEPATH "" FORCE)

# nvcc looks for its runtime in lib64, and the wheels keep it in lib.
get_filename_component(wheel_libraries "${wheel_nvcc}/../../lib" ABSOLUTE)
set(ENV{LIBRARY_PATH} "${wheel_libraries}:$ENV{LIBRARY_PATH}")
target_link_directories(_native PRIVATE "${wheel_libraries}")
