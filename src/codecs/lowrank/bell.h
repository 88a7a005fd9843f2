// The fixed distributions that a factor's levels are coded with: bell curves of several shapes,
// from heavy-tailed to nearly normal, and of many widths.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/rans.h"

namespace shoestring {

inline constexpr size_t kBellShapes = 4;
// Widths go by quarter octaves. This one is a standard deviation of about one level.
inline constexpr int kUnitWidth = 20;
inline constexpr int kBellWidths = 31;

// The symbols of a width are the zigzag codes of the levels that are likely enough, and then an
// escape for all others.
struct Bells {
  std::array<Frequencies, kBellWidths> frequencies;
  std::array<uint8_t, kBellWidths> escapes;
};

const Bells& bells_of(size_t shape);

// What to add to a magnitude before rounding it down. The narrower the bell, the more a level costs
// in bits, and so the wider the bin of zero.
double rounding_at(int width);

}  // namespace shoestring
