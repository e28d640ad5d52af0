# Installs the C header, and what `find_package(thor_trt)` reads.
include(CMakePackageConfigHelpers)

install(FILES plugins/include/thor_trt.h TYPE INCLUDE COMPONENT thor_trt)
target_include_directories(thor_trt_kernels INTERFACE
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/thor_trt")
configure_package_config_file(cmake/thor_trt-config.cmake.in package/thor_trt-config.cmake
  INSTALL_DESTINATION "${package_folder}" NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/thor_trt-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_folder}" COMPONENT thor_trt)
install(EXPORT thor_trt NAMESPACE thor_trt:: FILE thor_trt-targets.cmake
  DESTINATION "${package_folder}" COMPONENT thor_trt)
