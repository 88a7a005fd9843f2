// The entry for libFuzzer, or without it a program that replays a folder of inputs.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>

#include "fuzz.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  shoestring::is_accepted([&] { shoestring::fuzz({data, size}); });
  return 0;
}

#ifndef SHOESTRING_LIBFUZZER
// NOLINTNEXTLINE(bugprone-exception-escape): an exception fails the test
int main(int count, char** arguments) {
  if (count != 2 || std::filesystem::is_empty(arguments[1])) return EXIT_FAILURE;
  for (const auto& file : std::filesystem::directory_iterator(arguments[1])) {
    std::cerr << file.path() << '\n';
    std::ifstream in(file.path(), std::ios::binary);
    const shoestring::Bytes input(std::istreambuf_iterator<char>(in), {});
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
}
#endif
