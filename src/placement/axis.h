// How one axis is cut.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "shoestring/blocking.h"
#include "shoestring/error.h"

namespace shoestring::placement {

inline constexpr uint64_t kSlotAlignment = 64;

// Its pieces never grow from one to the next, and have at most two lengths.
class Axis {
 public:
  Axis(uint64_t length, const Blocking& blocking) : length_(length), blocking_(blocking) {}

  uint64_t pieces() const { return length_ == 0 ? 0 : ((length_ - 1) / blocking_.limit) + 1; }

  uint64_t start(uint64_t piece) const {
    if (piece >= pieces()) return length_;
    if (!blocking_.even) return piece * blocking_.limit;
    return (piece * (length_ / pieces())) + std::min(piece, length_ % pieces());
  }

  // Each of the two lengths, with the number of pieces that have it.
  std::array<std::pair<uint64_t, uint64_t>, 2> lengths() const {
    const uint64_t longest = start(1);
    const uint64_t shortest = length_ - start(pieces() - 1);
    const uint64_t longer =
        longest == shortest ? pieces() : (length_ - (shortest * pieces())) / (longest - shortest);
    return {{{longest, longer}, {shortest, pieces() - longer}}};
  }

 private:
  uint64_t length_;
  const Blocking& blocking_;
};

inline void check_block_count(uint64_t count) {
  if (count > kMaxBlocks) {
    throw Unsupported("there would be more than " + std::to_string(kMaxBlocks) +
                      " blocks; raise the limit on their axes");
  }
}

}  // namespace shoestring::placement
