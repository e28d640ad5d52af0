add_library(thor_trt_adapter OBJECT
  creator.cpp fields.cpp grants.cpp layer.cpp log.cpp plugin.cpp version.cpp)
target_link_libraries(thor_trt_adapter PUBLIC thor_trt_host thor_trt_tensorrt_headers ${CMAKE_DL_LIBS})
set_target_properties(thor_trt_adapter PROPERTIES POSITION_INDEPENDENT_CODE ON)

thor_trt_shared_library(thor_trt_plugins
  EXPORTS getCreators setLoggerFinder thor_trt_tensorrt_major
  SOURCES dynamic_entry.cpp)
thor_trt_shared_library(thor_trt_plugins_static
  EXPORTS thor_trt_tensorrt_major
  SOURCES static_entry.cpp)

foreach(library thor_trt_plugins thor_trt_plugins_static)
  target_link_libraries(${library} PRIVATE thor_trt_adapter)
  # TensorRT's global registry can hold our creators after its caller has closed the library.
  target_link_options(${library} PRIVATE LINKER:-z,nodelete)
endforeach()
