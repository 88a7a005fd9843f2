// Writing a packet's values over tensors, all or nothing.
#pragma once

#include <span>
#include <vector>

#include "base/commit.h"
#include "decode/aliased.h"
#include "decode/checked_tile.h"
#include "decode/decoder.h"

namespace shoestring {

class Overwrite {
 public:
  // Opens and checks every tile, and writes nothing. If the packet has a base, it is bound to
  // `target`. Both must outlive this. Throws as `apply` does.
  Overwrite(const Decoder& decoder, const IndexedBase& target);

  // All of the packet's.
  std::span<const CodedTile> tiles() const { return all_; }

  // Throws Error, with the tensors as they were, if shared memory would get two values.
  void write(Commit& commit) const;

 private:
  int threads_;
  std::vector<Tensor> targets_;  // one for each entry
  std::vector<CodedTile> all_;
  std::vector<CodedTile> in_place_;
  ChangeArena arena_;
  std::vector<KeptChanges> kept_;  // one for each of `in_place_`
  AliasedTensors aliased_;
};

}  // namespace shoestring
