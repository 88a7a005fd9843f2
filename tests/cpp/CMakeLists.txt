file(GLOB_RECURSE tests CONFIGURE_DEPENDS *.cpp)
add_executable(shoestring_tests ${tests})
target_include_directories(shoestring_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(shoestring_tests PRIVATE shoestring shoestring_flags GTest::gmock_main)

include(GoogleTest)
gtest_discover_tests(shoestring_tests DISCOVERY_MODE PRE_TEST)
