find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  aggregator.cpp all_reduce.cpp checkpoint.cpp error.cpp extras.cpp files.cpp gil.cpp interop.cpp
  module.cpp numerics.cpp options.cpp packet.cpp placement.cpp policy.cpp publisher.cpp
  recompute.cpp sender.cpp subscriber.cpp summable.cpp sync.cpp tensor.cpp)
target_link_libraries(_core PRIVATE shoestring shoestring_flags)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _core LIBRARY DESTINATION shoestring)
