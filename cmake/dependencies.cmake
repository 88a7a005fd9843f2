# Each dependency is taken from the system if it is there, else downloaded at a pinned release. If
# neither works, the build stops and names the package to install.
include(FetchContent)

function(shoestring_download name url package)
  set(archive "${CMAKE_BINARY_DIR}/downloads/${name}.tar.gz")
  if(NOT EXISTS "${archive}")
    message(STATUS "${name} is not installed; downloading ${url}")
    file(DOWNLOAD "${url}" "${archive}.part" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "${name} is not installed, and downloading it failed: ${status}. "
                          "Install it and try again; on Debian or Ubuntu: apt install ${package}")
    endif()
    file(RENAME "${archive}.part" "${archive}")
  endif()
  # Unpack only: the caller decides what to build.
  FetchContent_Declare(${name} URL "${archive}" SOURCE_SUBDIR none DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR "${${name}_SOURCE_DIR}" PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  shoestring_download(highway
    https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz libhwy-dev)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  set(HWY_FORCE_STATIC_LIBS ON CACHE BOOL "")
  add_subdirectory("${highway_SOURCE_DIR}" highway EXCLUDE_FROM_ALL)
  # Its headers are not written for our warnings.
  set_target_properties(hwy PROPERTIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "${highway_SOURCE_DIR}")
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  shoestring_download(xxhash
    https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.2.tar.gz libxxhash-dev)
  set(XXHASH_INCLUDE_DIR "${xxhash_SOURCE_DIR}")
endif()

find_path(ZSTD_INCLUDE_DIR zstd_errors.h)
find_library(ZSTD_LIBRARY zstd)
if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_LIBRARY)
  shoestring_download(zstd
    https://github.com/facebook/zstd/archive/refs/tags/v1.5.7.tar.gz libzstd-dev)
  enable_language(C)
  file(GLOB zstd_sources "${zstd_SOURCE_DIR}/lib/common/*.c" "${zstd_SOURCE_DIR}/lib/*compress/*.c")
  add_library(zstd_objects OBJECT ${zstd_sources})
  target_compile_definitions(zstd_objects PRIVATE ZSTD_DISABLE_ASM)
  set(ZSTD_INCLUDE_DIR "${zstd_SOURCE_DIR}/lib")
endif()

find_path(EIGEN_INCLUDE_DIR Eigen/Core PATH_SUFFIXES eigen3)
if(NOT EIGEN_INCLUDE_DIR)
  shoestring_download(eigen
    https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz libeigen3-dev)
  set(EIGEN_INCLUDE_DIR "${eigen_SOURCE_DIR}")
endif()

if(SHOESTRING_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock_main)
    shoestring_download(googletest
      https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz libgmock-dev)
    set(INSTALL_GTEST OFF CACHE BOOL "")
    add_subdirectory("${googletest_SOURCE_DIR}" googletest EXCLUDE_FROM_ALL)
  endif()
endif()
