// Taking out of a plane of exponents what their rows and their columns have in common.
//
// A value's scale is close to that of its row times that of its column, above all in an optimizer's
// state. In exponents that is a sum.
#pragma once

#include <cstdint>
#include <optional>

#include "codecs/tiling.h"
#include "kernels/range_coder.h"

namespace shoestring {

// Each plane has a byte for each of the tile's values. All sums are modulo 256.
struct LineOffsets {
  // Nothing if they would not pay for themselves.
  static std::optional<LineOffsets> fit(const uint8_t* plane, const Tile& tile);

  static LineOffsets read(RangeDecoder& in, const Tile& tile);
  void write(RangeEncoder& out) const;

  void subtract_from(uint8_t* plane, size_t count) const;
  void add_to(uint8_t* plane, size_t count) const;

  Bytes rows;
  Bytes columns;
};

}  // namespace shoestring
