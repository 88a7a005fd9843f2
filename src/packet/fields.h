// The encodings of names, layouts and extras. Readers throw CorruptPacket and Unsupported.
#pragma once

#include <array>
#include <string>

#include "base/bytes.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Each within its limit.
size_t read_tensor_count(ByteReader& in);
std::string read_name(ByteReader& in);

// A tensor's dtype and shape.
void write_layout(ByteWriter& out, const Tensor& tensor);
void read_layout(ByteReader& in, Tensor& tensor);

Role read_role(uint64_t number);

// Codes a sequence of names. A name borrows its start from the one before and its end from the one
// before that, as in "layer.1.weight", "layer.1.bias", "layer.2.weight".
class NameCode {
 public:
  void write(ByteWriter& out, const std::string& name);
  std::string read(ByteReader& in);

 private:
  std::string last_;
  std::string before_last_;
};

// The writer throws Error for a repeated name or text that is not UTF-8.
void write_extras(ByteWriter& out, const Extras& extras);
Extras read_extras(ByteReader& in);

}  // namespace shoestring
