// Writing a packet's values over tensors, all or nothing.
#pragma once

#include <memory>
#include <span>

#include "base/commit.h"
#include "decode/tiles.h"
#include "packet/base.h"

namespace shoestring {

// The public `apply`, in two halves.
class Overwrite {
 public:
  // Opens and checks every tile, and writes nothing. If the packet has a base, it is bound to
  // `target`. Both must outlive this.
  Overwrite(Packet& packet, const Base& target, int threads);
  ~Overwrite();

  // All of the packet's.
  std::span<const CodedTile> tiles() const;

  // Throws Error, with the tensors as they were, if shared memory would get two values.
  void write(Commit& commit) const;

 private:
  struct Plan;
  std::unique_ptr<const Plan> plan_;
};

}  // namespace shoestring
