// The example's transport. shoestring itself opens no file and no socket.
#pragma once

#include <shoestring/error.h>
#include <shoestring/tensor.h>

#include <stdexcept>
#include <string>

// Both throw std::system_error. A file is written whole, or left as it was.
shoestring::Bytes read_file(const std::string& path);
void write_file(const std::string& path, shoestring::ByteSpan bytes);

// Returns `use(bytes)` for the file's bytes. If shoestring refuses them, the error names the file.
template <typename Use>
auto with_file(const std::string& path, Use use) {
  try {
    return use(read_file(path));
  } catch (const shoestring::Error& error) {
    throw std::runtime_error(path + ": " + error.what());
  }
}
