#include "files.h"

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <system_error>

shoestring::Bytes read_file(const std::string& path) {
  std::error_code error;
  const auto nbytes = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, "cannot read " + path);

  shoestring::Bytes bytes(nbytes);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  }
  return bytes;
}

void write_file(const std::string& path, shoestring::ByteSpan bytes) {
  const std::string partial = path + ".part";
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  file.close();
  if (!file || std::rename(partial.c_str(), path.c_str()) != 0) {
    const int cause = errno;
    std::remove(partial.c_str());
    throw std::system_error(cause, std::generic_category(), "cannot write " + path);
  }
}
