# Adds the GPU kernels to _native.
if(NOT DEFINED LEVATTN_CUDA_ARCHITECTURES)
  set(LEVATTN_CUDA_ARCHITECTURES "$ENV{LEVATTN_CUDA_ARCHITECTURES}")
endif()
string(REGEX MATCHALL "[^,; ]+" architectures "${LEVATTN_CUDA_ARCHITECTURES}")
if(NOT architectures)
  # Machine code for this machine's own GPUs spares their first run the assembly of PTX.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  set(architectures 80 90a)
  foreach(major 10 11 12)
    if(present MATCHES "${major}\\." AND known MATCHES "sm_${major}0")
      list(APPEND architectures ${major}0)
    endif()
  endforeach()
endif()
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
foreach(name IN LISTS architectures)
  if(NOT name MATCHES "^([89][0-9]|1[0-9][0-9]|90a)$")
    message(FATAL_ERROR "LEVATTN_CUDA_ARCHITECTURES holds '${name}'. "
                        "Fix: list compute capabilities from 80 on, such as 80,90a,120.")
  endif()
endforeach()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.2)
  message(FATAL_ERROR "The GPU kernels need CUDA 12.2 or later, got ${CMAKE_CUDA_COMPILER_VERSION} "
                      "(${CMAKE_CUDA_COMPILER}). Fix: name a newer nvcc in CUDACXX, or set "
                      "LEVATTN_CUDA=OFF to build without them.")
endif()

# The Ampere kernels are compiled once, to PTX for the oldest GPU. That is assembled for each GPU in
# the list, and shipped as well, for the driver to assemble on any later one.
list(TRANSFORM architectures REPLACE "a$" "" OUTPUT_VARIABLE numbers)
list(REMOVE_DUPLICATES numbers)
list(GET numbers 0 oldest)
list(TRANSFORM numbers PREPEND "sm_")
list(JOIN numbers "," machine_code)

set(here "${CMAKE_CURRENT_LIST_DIR}")
set(ampere ampere/key_gradients.cu ampere/forward.cu ampere/query_gradients.cu ampere/score_sums.cu
           ampere/backward.cu attention/plan.cu attention/tile_lists.cu paged/decode.cu
           paged/ampere_prefill.cu attention/key_parts.cu attention/mask_bits.cu
           attention/bias_lines.cu small/forward.cu small/backward.cu small/few_keys.cu
           small/few_queries.cu attention/gradient_parts.cu strays/set_apart.cu
           strays/backward.cu strays/forward.cu)
list(TRANSFORM ampere PREPEND "${here}/")
set(options "-arch=compute_${oldest}" "-code=${machine_code},compute_${oldest}")
# For CI, which cannot run these kernels, and looks only at Hopper's machine code.
if("$ENV{LEVATTN_UNOPTIMISED_AMPERE}")
  set(options "-arch=compute_${oldest}" "-code=sm_${oldest},compute_${oldest}" --Ofast-compile=max)
endif()
set_source_files_properties(${ampere} PROPERTIES COMPILE_OPTIONS "${options}")
target_sources(_native PRIVATE "${here}/handlers.cc" ${ampere})

if("90a" IN_LIST architectures)
  set(hopper "${here}/hopper/forward/launch.cu" "${here}/hopper/backward/fused/launch.cu"
             "${here}/hopper/backward/split/launch.cu" "${here}/paged/hopper_prefill.cu"
             "${here}/hopper/backward/tiny.cu" "${here}/hopper/backward/one_tile.cu"
             "${here}/hopper/ptx/tensor_map.cu")
  set_source_files_properties(${hopper} PROPERTIES COMPILE_OPTIONS
                                                   "-gencode=arch=compute_90a,code=sm_90a")
  target_sources(_native PRIVATE "${here}/hopper/backward/launch.cc" ${hopper})
  target_compile_definitions(_native PRIVATE LEVATTN_HOPPER)
  # This one merges in clusters where it can, which older PTX cannot express.
  if(oldest LESS 90)
    list(TRANSFORM options REPLACE "sm_90," "")
    set_source_files_properties("${here}/small/forward.cu" PROPERTIES COMPILE_OPTIONS
                                "${options};-gencode=arch=compute_90,code=sm_90")
  endif()
endif()

# For CI. A user's other nvcc may serialise an instance, and half the speed is better than no build.
if("$ENV{LEVATTN_CHECK_WGMMA}")
  set_property(TARGET _native PROPERTY CUDA_COMPILER_LAUNCHER "${here}/check_wgmma.sh")
endif()

target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(
  _native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" toolkit "${CMAKE_CUDA_COMPILER_VERSION}")
list(JOIN architectures "," recorded)
target_compile_definitions(_native PRIVATE LEVATTN_CUDA_TOOLKIT="${toolkit}"
                                           LEVATTN_CUDA_ARCHITECTURES="${recorded}")
message(STATUS "levattn: building GPU kernels for ${recorded} with CUDA ${toolkit}")
# The options above name the architectures. With a static runtime the module imports on a machine
# that has no CUDA at all.
set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20
                                         CUDA_RUNTIME_LIBRARY Static)

include("${here}/../cudnn/graphs.cmake")
