# Federated learning through files, with no Python. docs/guides/cpp.md shows how to run it.
cmake_minimum_required(VERSION 3.24)
project(shoestring_example LANGUAGES CXX)

if(NOT TARGET shoestring::shoestring)
  find_package(shoestring REQUIRED)
endif()

add_library(example STATIC files.cpp regression.cpp)
target_link_libraries(example PUBLIC shoestring::shoestring)

add_executable(client client.cpp)
target_link_libraries(client PRIVATE example)

add_executable(aggregator aggregator.cpp)
target_link_libraries(aggregator PRIVATE example)
