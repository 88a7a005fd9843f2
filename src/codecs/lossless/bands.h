// Sorting values by their base's exponent. A step of one size changes a small weight more often
// than a large one, and by more units in the last place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "codecs/update.h"
#include "kernels/range_coder.h"

namespace shoestring {

// Whether the exponents can differ at all.
bool has_exponents(const Reference& reference);

// One byte for each of the base's values.
void take_exponents(DType dtype, const void* base, size_t count, uint8_t* exponents);

// Consecutive exponents. The first and the last band also take all beyond them.
struct Bands {
  static constexpr size_t kMost = 16;

  // At most `most` bands that cover nearly all of these exponents, and `spare` more above them.
  static Bands fit(std::span<const uint8_t> exponents, size_t most, size_t spare = 0);

  static Bands read(RangeDecoder& in);
  void write(RangeEncoder& out) const;

  // Replaces each exponent by its band.
  void classify(std::span<uint8_t> exponents) const;

  uint8_t lowest = 0;
  size_t count = 1;
};

}  // namespace shoestring
