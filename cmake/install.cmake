# The component `cpp`: the headers, the library, and a package for find_package(shoestring) that
# still works if its prefix is moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/shoestring")

install(TARGETS shoestring EXPORT shoestring-targets
  ARCHIVE COMPONENT cpp
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/shoestring TYPE INCLUDE COMPONENT cpp)
install(FILES LICENSE NOTICE TYPE DOC COMPONENT cpp)
install(DIRECTORY licenses TYPE DOC COMPONENT cpp)

configure_file(cmake/shoestring-config.cmake.in shoestring-config.cmake @ONLY)
# Before 1.0, a minor release may change the API.
write_basic_package_version_file(shoestring-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT shoestring-targets NAMESPACE shoestring:: DESTINATION "${package_dir}" COMPONENT cpp)
install(FILES
  "${PROJECT_BINARY_DIR}/shoestring-config.cmake"
  "${PROJECT_BINARY_DIR}/shoestring-config-version.cmake"
  DESTINATION "${package_dir}" COMPONENT cpp)
