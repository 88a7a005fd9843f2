// Writing a packet's values over tensors, all or nothing.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/commit.h"
#include "base/write_probe.h"
#include "decode/aliased.h"
#include "decode/checked_tile.h"
#include "decode/decoder.h"

namespace shoestring {

// torch does not know that a tensor lies in a read-only map, so this asks the system. The tensor is
// not empty. Throws Unsupported.
void check_writable(WriteProbe& probe, const Tensor& tensor);

// Gives a tile's changes if the caller knows them already.
using KnownChanges = std::function<KeptChanges(const CodedTile&)>;

class Overwrite {
 public:
  // Opens and checks every tile that is not `known`, and writes nothing. If the packet has a base,
  // it is bound to `target`. Both must outlive this. Throws as `apply` does.
  Overwrite(const Decoder& decoder, const IndexedBase& target, const KnownChanges& known = {});

  // All of the packet's.
  std::span<const CodedTile> tiles() const { return all_; }

  // Throws Error, with the tensors as they were, if shared memory would get two values.
  void write(Commit& commit);

  // The names of the tensors that `write` has changed, in the packet's order.
  std::vector<std::string> changed() const;

 private:
  int threads_;
  std::vector<Tensor> targets_;  // one for each entry
  std::vector<CodedTile> all_;
  std::vector<CodedTile> in_place_;
  ChangeArena arena_;
  std::vector<KeptChanges> kept_;  // one for each of `in_place_`
  Bytes has_changed_;              // likewise
  std::vector<size_t> writers_;    // for each entry, the one that writes its memory
  AliasedTensors aliased_;
};

}  // namespace shoestring
