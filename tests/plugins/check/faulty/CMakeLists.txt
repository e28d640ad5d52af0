# Both libraries once more, in faulty/, with tactics that are wrong on purpose. For a real GPU,
# ask for the targets thor_trt_kernels_faulty and thor_trt_plugins_faulty.
function(faulty_library original)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MAP" "SOURCES;LINK")
  set(name ${original}_faulty)
  add_library(${name} SHARED ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE
    thor_trt_faults thor_trt_host thor_trt_device thor_trt_build_id ${arg_LINK})
  target_link_options(${name} PRIVATE "LINKER:--version-script=${arg_MAP}" LINKER:--no-undefined
    LINKER:-z,nodelete LINKER:--wrap=_ZN8thor_trt15qk_norm_rope_opEv)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${original}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/faulty" EXCLUDE_FROM_ALL $<NOT:$<BOOL:${THOR_TRT_FAKE_GPU}>>)
endfunction()

add_library(thor_trt_faults OBJECT tactics.cpp)
target_link_libraries(thor_trt_faults PRIVATE thor_trt_host)
target_compile_definitions(thor_trt_faults PRIVATE FAKE_GPU=$<BOOL:${THOR_TRT_FAKE_GPU}>)

faulty_library(thor_trt_kernels MAP "${PROJECT_BINARY_DIR}/thor_trt_kernels.map")
if(TARGET thor_trt_adapter)
  faulty_library(thor_trt_plugins MAP "${PROJECT_BINARY_DIR}/plugins/tensorrt/thor_trt_plugins.map"
    SOURCES "${PROJECT_SOURCE_DIR}/plugins/tensorrt/dynamic_entry.cpp" LINK thor_trt_adapter)
endif()
