# A library of all ops plus SOURCES, which exports only the C symbols in EXPORTS.
#
# One that programs link has an ABI number, which is in its SONAME and its symbols' version. Its
# PRIVATE_EXPORTS serve the Python package of the same release, and nobody else.
function(thor_trt_shared_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ABI" "EXPORTS;PRIVATE_EXPORTS;SOURCES")
  add_library(${name} SHARED ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE thor_trt_host thor_trt_device thor_trt_build_id)

  if(THOR_TRT_FAKE_GPU)
    list(APPEND arg_EXPORTS "thor_trt_fake_*")
  endif()
  set(versions "{ global: ${arg_EXPORTS}; local: *; };\n")
  if(arg_ABI)
    set_property(TARGET ${name} PROPERTY SOVERSION ${arg_ABI})
    set(versions
      "THOR_TRT_${arg_ABI} ${versions}THOR_TRT_PRIVATE { global: ${arg_PRIVATE_EXPORTS}; };\n")
  endif()
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "${versions}")
  target_link_options(${name} PRIVATE "LINKER:--version-script=${script}" "LINKER:--no-undefined")
  set_property(TARGET ${name} PROPERTY LINK_DEPENDS "${script}")

  string(REPLACE "thor_trt_" "" short_name ${name})
  set_property(TARGET ${name} PROPERTY EXPORT_NAME ${short_name})
  install(TARGETS ${name} EXPORT thor_trt LIBRARY COMPONENT thor_trt NAMELINK_COMPONENT link)
endfunction()
