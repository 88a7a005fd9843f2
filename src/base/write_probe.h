// Asking the system whether memory can be written to, without faulting.
#pragma once

#include <array>

namespace shoestring {

// It has the system copy bytes onto themselves through a pipe, which fails where a write would.
class WriteProbe {
 public:
  // Throws std::system_error if the process may open no more files.
  WriteProbe();
  ~WriteProbe();
  WriteProbe(const WriteProbe&) = delete;
  WriteProbe& operator=(const WriteProbe&) = delete;

  // For two bytes that nothing else writes to meanwhile. Do not ask again once it has said no.
  bool can_write(const void* one, const void* other);

 private:
  std::array<int, 2> pipe_{};
};

}  // namespace shoestring
