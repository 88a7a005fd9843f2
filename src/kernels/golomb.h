// Ascending positions as Golomb-Rice codes of their gaps, in CE-FedAvg's order of bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

using Positions = std::vector<uint64_t>;

// A gap is written as gap >> shift ones, a zero, and its low `shift` bits, the highest first.
struct GolombCode {
  static constexpr int kMaxShift = 62;

  int shift = 0;
  // If set, a gap is the number of positions skipped. If not, later gaps are one more than that.
  bool counts_skipped = true;

  // The code with the fewest bits for these.
  static GolombCode fitted(std::span<const uint64_t> positions);
  // CE-FedAvg's, for a share of positions that are dropped, from 0 to under 1.
  static GolombCode nominal(double dropped);

  uint64_t bits(std::span<const uint64_t> positions) const;
  // `positions` ascend strictly.
  Bytes write(std::span<const uint64_t> positions) const;
  // Throws CorruptPacket unless `stream` is exactly `count` strictly ascending positions below
  // `end`.
  Positions read(ByteSpan stream, size_t count, uint64_t end) const;
};

}  // namespace shoestring
