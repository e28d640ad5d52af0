# emulated/libthor_trt_kernels.so takes a Hopper GPU for a Thor, and runs the sm110 files emulated.
find_package(Python COMPONENTS Interpreter REQUIRED)
set(sources ${device_sources})
list(FILTER sources INCLUDE REGEX "sm110[^/]*\\.cu$")
file(GLOB emulator CONFIGURE_DEPENDS device/* rewrite.py rules.py back_end.py)

set(objects)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}/plugins" "${source}")
  string(MAKE_C_IDENTIFIER "${name}" name)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  set(flags -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -Xcompiler=-fPIC
    "-I${PROJECT_SOURCE_DIR}/plugins" -isystem "${CUTLASS_INCLUDE_DIR}")
  add_custom_command(OUTPUT "${object}"
    COMMAND "${Python_EXECUTABLE}" -m tests.support.emulator "${source}" "${object}" --wait-seconds 30 ${flags}
    COMMAND "${CMAKE_CUDA_COMPILER}" ${flags} -arch=sm_110a -MM -MT "${object}" -MF "${object}.d"
      "${source}"
    DEPENDS "${source}" ${emulator} DEPFILE "${object}.d" JOB_POOL nvcc
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
  list(APPEND objects "${object}")
endforeach()

add_library(thor_trt_emulated SHARED EXCLUDE_FROM_ALL thor_gpu.cu ${objects}
  "$<FILTER:$<TARGET_OBJECTS:thor_trt_device>,EXCLUDE,(sm110[^/]*|core/gpu\\.cu\\.o)$>")
target_link_libraries(thor_trt_emulated PRIVATE thor_trt_host thor_trt_build_id)
target_link_options(thor_trt_emulated PRIVATE
  "LINKER:--version-script=${PROJECT_BINARY_DIR}/thor_trt_kernels.map" "LINKER:--no-undefined")
set_target_properties(thor_trt_emulated PROPERTIES OUTPUT_NAME thor_trt_kernels
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/emulated")
