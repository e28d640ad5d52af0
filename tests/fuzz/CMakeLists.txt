# With clang and CXXFLAGS=-fsanitize=fuzzer-no-link this is a libFuzzer program. Otherwise it runs
# the inputs that test_native_parsers.py gives it.
add_executable(fuzz_parsers targets.cpp)
target_link_libraries(fuzz_parsers PRIVATE thor_trt_host thor_trt_device thor_trt_build_id)
if(TARGET thor_trt_adapter)
  target_sources(fuzz_parsers PRIVATE plugin_fields.cpp)
  target_link_libraries(fuzz_parsers PRIVATE thor_trt_adapter)
  target_compile_definitions(fuzz_parsers PRIVATE HAS_TENSORRT)
endif()
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
else()
  target_sources(fuzz_parsers PRIVATE replay.cpp)
endif()
