# With SHOESTRING_FUZZ these are libFuzzer's programs. Otherwise they are tests, which replay the
# seeds and findings in cases/.
add_library(fuzz_entry OBJECT entry.cpp)
target_include_directories(fuzz_entry PUBLIC "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(fuzz_entry PUBLIC shoestring shoestring_flags)
if(SHOESTRING_FUZZ)
  target_compile_definitions(fuzz_entry PRIVATE SHOESTRING_LIBFUZZER)
  target_link_options(fuzz_entry PUBLIC -fsanitize=fuzzer)
endif()

foreach(parser packet state sync recipe schedule interop deflate)
  add_executable(fuzz_${parser} ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE fuzz_entry)
  add_test(NAME Fuzz.${parser} COMMAND fuzz_${parser} "${CMAKE_CURRENT_SOURCE_DIR}/cases/${parser}")
endforeach()
