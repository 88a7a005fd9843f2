// The system calls for checkpoints that Python lacks, or that must run without its lock.
//
// Failures throw std::system_error, which reaches Python as OSError.
#pragma once

#include <cstdint>

#include "shoestring/tensor.h"

namespace shoestring::python {

// Writes all of `bytes` there, and has the system start on putting them on the disk.
void write_at(int descriptor, ByteSpan bytes, uint64_t offset);

// Writes a file from its start. Small pieces wait for others, or for `flush`.
class FileWriter {
 public:
  explicit FileWriter(int descriptor) : descriptor_(descriptor) {}

  void write(ByteSpan bytes);
  void flush();

 private:
  int descriptor_;
  uint64_t offset_ = 0;
  Bytes waiting_;
};

}  // namespace shoestring::python
