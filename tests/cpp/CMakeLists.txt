file(GLOB_RECURSE tests CONFIGURE_DEPENDS *.cpp)
add_executable(shoestring_tests ${tests})
target_include_directories(shoestring_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(shoestring_tests PRIVATE shoestring shoestring_flags GTest::gmock_main
  $<IF:$<BOOL:${hwy_FOUND}>,hwy::hwy,hwy>)
set_source_files_properties(format/golden_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SHOESTRING_FORMAT_DIR="${PROJECT_SOURCE_DIR}/tests/format")

include(GoogleTest)
gtest_discover_tests(shoestring_tests DISCOVERY_MODE PRE_TEST)
