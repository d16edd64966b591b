# Adds the CPU kernel to _native.
set(here "${CMAKE_CURRENT_LIST_DIR}")
foreach(name handlers instruction_sets paged passes plan scratch turn workers)
  target_sources(_native PRIVATE "${here}/${name}.cc")
endforeach()
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads)

# Compiles tile/ with these flags. Of an inline function that several objects define, the linker
# keeps the first copy, so these objects come last, and the widest instructions last of all.
function(add_cpu_kernel name)
  add_library(cpu_${name} OBJECT "${here}/tile/kernel.cc")
  set_target_properties(cpu_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
                                               CXX_VISIBILITY_PRESET hidden)
  target_include_directories(cpu_${name} PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
  target_compile_definitions(cpu_${name} PRIVATE LEVATTN_KERNEL=kernel_${name})
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=fast ${ARGN})
  # On Arm, GCC's early scheduling hoists so many loads that the product spills its sums.
  target_compile_options(cpu_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(_native PRIVATE cpu_${name})
endfunction()

add_cpu_kernel(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_cpu_kernel(avx2 -mavx2 -mfma)
  add_cpu_kernel(avx512 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  target_compile_definitions(_native PRIVATE LEVATTN_CPU_X86)
endif()
