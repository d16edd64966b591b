# Adds the route to cuDNN's graph API to _native. It needs headers only, which come from NVIDIA's
# wheels, and at run time it opens the cuDNN that JAX has loaded.
set(cudnn_includes "")
foreach(header cudnn_frontend.h cudnn.h nvrtc.h)
  unset(folder)
  find_path(folder ${header} PATHS ${python_path} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
            PATH_SUFFIXES include nvidia/cudnn_jit/include nvidia/cu13/include
            NO_DEFAULT_PATH NO_CACHE)
  if(NOT folder)
    message(WARNING "${header} was not found, so `cudnn` will serve packed rows through a dense "
                    "mask. Fix: build without --no-build-isolation, which installs it.")
    return()
  endif()
  list(APPEND cudnn_includes "${folder}")
endforeach()

# After the toolkit's own, so that the wheels add only what it lacks.
list(TRANSFORM cudnn_includes PREPEND "-idirafter")
set_source_files_properties(
  "${CMAKE_CURRENT_LIST_DIR}/graphs.cc"
  PROPERTIES COMPILE_OPTIONS "-O0;${cudnn_includes}"
             COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB")
set_source_files_properties(csrc/module.cc PROPERTIES COMPILE_DEFINITIONS LEVATTN_CUDNN)
target_sources(_native PRIVATE "${CMAKE_CURRENT_LIST_DIR}/graphs.cc"
                               "${CMAKE_CURRENT_LIST_DIR}/handler.cc")
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
