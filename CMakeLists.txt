cmake_minimum_required(VERSION 3.24)

file(STRINGS python/shoestring/__init__.py version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(shoestring VERSION ${version} LANGUAGES CXX)

option(SHOESTRING_PYTHON "Build the Python extension" OFF)
option(SHOESTRING_TESTS "Build the C++ tests" OFF)
option(SHOESTRING_FUZZ "Build the fuzzers" OFF)
option(SHOESTRING_INSTALL "Install the C++ library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
option(SHOESTRING_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/dependencies.cmake)

# Fusing a product into a sum would change decoded bits from one CPU to the next. Nothing here reads
# floating-point exception flags or errno, and saying so lets plain loops vectorise.
add_library(shoestring_flags INTERFACE)
target_compile_options(shoestring_flags INTERFACE
  -ffp-contract=off -fno-trapping-math -fno-math-errno
  -Wall -Wextra -Wconversion $<$<BOOL:${SHOESTRING_WERROR}>:-Werror>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(shoestring STATIC ${sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(src/base/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
add_library(shoestring::shoestring ALIAS shoestring)
target_compile_features(shoestring PUBLIC cxx_std_20)
target_include_directories(shoestring
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_include_directories(shoestring SYSTEM PRIVATE ${EIGEN_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR}
  ${ZSTD_INCLUDE_DIR})
target_link_libraries(shoestring PRIVATE $<BUILD_INTERFACE:shoestring_flags> Threads::Threads)
if(hwy_FOUND)
  target_link_libraries(shoestring PRIVATE hwy::hwy)
else()
  # A downloaded Highway goes inside the archive, so that an installed library has no need of it.
  target_link_libraries(shoestring PRIVATE $<BUILD_INTERFACE:hwy>)
  target_sources(shoestring PRIVATE $<TARGET_OBJECTS:hwy>)
endif()
if(TARGET zstd_objects)
  target_sources(shoestring PRIVATE $<TARGET_OBJECTS:zstd_objects>)
else()
  target_link_libraries(shoestring PRIVATE $<BUILD_INTERFACE:${ZSTD_LIBRARY}> $<INSTALL_INTERFACE:zstd>)
endif()

if(SHOESTRING_INSTALL)
  include(cmake/install.cmake)
endif()

if(SHOESTRING_PYTHON)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  add_subdirectory(python/bindings)
endif()

if(SHOESTRING_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  # Here for clang-tidy. Its test builds it on its own, against an installed library.
  add_subdirectory(examples/cpp EXCLUDE_FROM_ALL)
endif()

if(SHOESTRING_TESTS OR SHOESTRING_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
