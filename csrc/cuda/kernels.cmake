# Adds the GPU kernels to _native.
enable_language(CUDA)

set(here "${CMAKE_CURRENT_LIST_DIR}")
target_sources(
  _native
  PRIVATE "${here}/handlers.cc"
          "${here}/plan.cu"
          "${here}/hopper/backward.cc"
          "${here}/hopper/forward/launch.cu"
          "${here}/hopper/fused/launch.cu"
          "${here}/hopper/split/launch.cu"
          "${here}/hopper/tensor_map.cu")
target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(
  _native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>"
                  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" toolkit "${CMAKE_CUDA_COMPILER_VERSION}")
target_compile_definitions(_native PRIVATE LEVATTN_CUDA_TOOLKIT="${toolkit}"
                                           LEVATTN_CUDA_ARCHITECTURES="90a")
# With a static runtime the module imports on a machine that has no CUDA at all.
set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY Static)
# The -gencode option above names the architectures.
set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
