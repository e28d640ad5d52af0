cmake_minimum_required(VERSION 3.25)

# The release is stated once, for Python, and the ABI's version once, for C.
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "\"(([0-9]+\\.[0-9]+\\.[0-9]+).*)\"" version "${version}")
set(release "${CMAKE_MATCH_1}")  # With any suffix, such as rc1.
project(thor_trt VERSION ${CMAKE_MATCH_2} LANGUAGES NONE)
file(STRINGS plugins/include/thor_trt.h abi_version REGEX "^#define THOR_TRT_ABI_VERSION ")
string(REGEX MATCH "[0-9]+" abi_version "${abi_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  pyproject.toml plugins/include/thor_trt.h)

option(THOR_TRT_FAKE_GPU "Replace the kernels with CPU stand-ins, for testing host code" OFF)
option(THOR_TRT_SANITIZE "Build host code with ASan and UBSan" OFF)
option(THOR_TRT_TESTS "Build the test programs" OFF)

include(cmake/Architectures.cmake)
if(NOT THOR_TRT_ARCHS AND NOT THOR_TRT_FAKE_GPU)
  message(STATUS "No GPU and no THOR_TRT_ARCHS: building no kernels. Export still works.")
  if(NOT SKBUILD)
    install(CODE [[message(FATAL_ERROR
      "This build has no libraries. Configure it with -DTHOR_TRT_ARCHS=110a, for Thor.")]])
  endif()
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)
include(GNUInstallDirs)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(THOR_TRT_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=address,undefined)
endif()

# Every folder under plugins/ops is an op.
file(GLOB contracts CONFIGURE_DEPENDS plugins/ops/*/contract.cpp)
list(TRANSFORM contracts REPLACE ".*/([^/]+)/contract.cpp" "THOR_TRT_OP(\\1)")
list(JOIN contracts "\n" op_list)
file(CONFIGURE OUTPUT generated/op_list.inc CONTENT "${op_list}\n")

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS
  plugins/core/*.cpp plugins/device/*.cpp plugins/layers/*.cpp plugins/ops/*.cpp)
add_library(thor_trt_host OBJECT ${host_sources})
# These loop over whole tensors, which is too slow in a debug build.
set_property(SOURCE plugins/core/check/comparison.cpp plugins/core/check/sample.cpp PROPERTY COMPILE_OPTIONS -O2)
find_package(Threads REQUIRED)
target_link_libraries(thor_trt_host PUBLIC Threads::Threads)
target_include_directories(thor_trt_host PUBLIC plugins PRIVATE "${PROJECT_BINARY_DIR}/generated")

if(THOR_TRT_FAKE_GPU)
  file(GLOB fake_sources CONFIGURE_DEPENDS tests/support/fake_gpu/*.cpp)
  add_library(thor_trt_device OBJECT ${fake_sources})
else()
  include(cmake/Kernels.cmake)
endif()
target_include_directories(thor_trt_device PUBLIC plugins)

# Verdicts on tactics are stored under a hash of the object code.
set(objects $<TARGET_OBJECTS:thor_trt_host> $<TARGET_OBJECTS:thor_trt_device>)
add_custom_command(OUTPUT generated/build_id.cpp
  COMMAND "${CMAKE_COMMAND}" "-DOBJECTS=${objects}" -DOUTPUT=generated/build_id.cpp
    "-DVERSION=${release}" "-DARCHS=${THOR_TRT_ARCHS}"
    -P "${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake"
  DEPENDS ${objects} thor_trt_host thor_trt_device cmake/BuildId.cmake VERBATIM)
add_library(thor_trt_build_id OBJECT generated/build_id.cpp)

if(left_out)
  list(REMOVE_DUPLICATES left_out)
  add_custom_command(OUTPUT generated/left_out.cpp
    COMMAND "${CMAKE_COMMAND}" "-DOBJECTS=${objects}" -DOUTPUT=generated/left_out.cpp
      "-DNM=${CMAKE_NM}" "-DFAMILIES=${left_out}" -P "${PROJECT_SOURCE_DIR}/cmake/LeftOut.cmake"
    DEPENDS ${objects} thor_trt_host thor_trt_device cmake/LeftOut.cmake VERBATIM)
  # An archive, so that the emulator's library, which has such launchers, keeps its own.
  add_library(thor_trt_left_out STATIC generated/left_out.cpp)
  target_include_directories(thor_trt_left_out PRIVATE plugins)
  target_link_libraries(thor_trt_build_id INTERFACE thor_trt_left_out)
endif()

include(cmake/SharedLibrary.cmake)
thor_trt_shared_library(thor_trt_kernels ABI ${abi_version}
  EXPORTS thor_trt_abi_version thor_trt_last_error "thor_trt_node_*"
  PRIVATE_EXPORTS "thor_trt_internal_*")
include(cmake/Package.cmake)

if(THOR_TRT_TESTS AND "90a" IN_LIST THOR_TRT_ARCHS)
  add_subdirectory(tests/support/emulator)
endif()

include(cmake/TensorRT.cmake)
if(TARGET thor_trt_tensorrt_headers)
  add_subdirectory(plugins/tensorrt)
  if(THOR_TRT_TESTS)
    add_subdirectory(tests/support/trt_host)
  endif()
endif()

if(THOR_TRT_TESTS)
  add_subdirectory(tests/plugins/check/faulty)
endif()
if(THOR_TRT_TESTS AND THOR_TRT_FAKE_GPU AND THOR_TRT_SANITIZE)
  add_subdirectory(tests/fuzz)
endif()
