// Writing to tensors that overlap in some other way than as plain ties.
#pragma once

#include <set>
#include <span>
#include <string>

#include "decode/decoder.h"

namespace shoestring {

// They are decoded apart, written, and read back. That shows whether the packet gives their memory
// one value.
class AliasedTensors {
 public:
  AliasedTensors() = default;
  // Decodes these tiles, and writes nothing. `targets` has a tensor for each entry.
  AliasedTensors(const Decoder& decoder, std::span<const CodedTile> tiles,
                 std::span<const Tensor> targets);

  // It may be called again. Throws Error, with the tensors as they were.
  void write() const;

  // The names of those that `write` changes.
  std::set<std::string> changed() const;

 private:
  Tensors targets_;
  Tensors wanted_;
  Tensors before_;
};

}  // namespace shoestring
