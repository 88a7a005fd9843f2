// How one axis is cut.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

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

  // Of the pieces' lengths.
  double sum_of_squares() const {
    const auto longest = static_cast<double>(start(1));
    const auto shortest = static_cast<double>(length_ - start(pieces() - 1));
    return ((longest + shortest) * static_cast<double>(length_)) -
           (longest * shortest * static_cast<double>(pieces()));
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
