// The entropy coding of a factor's levels.
#pragma once

#include <cstddef>

#include "codecs/lowrank/product.h"
#include "codecs/lowrank/spread.h"
#include "kernels/range_coder.h"

namespace shoestring {

// Chooses the shape, and shifts all widths, to suit a sample of the levels.
void fit_bells(Spread& spread, const Factor& levels, bool prefers_speed);

void write_levels(RangeEncoder& out, const Spread& spread, const Factor& levels,
                  bool prefers_speed);
Factor read_levels(RangeDecoder& in, size_t lines, size_t rank);

}  // namespace shoestring
