// What turns a tile's levels back into differences: its step and its centroids.
#pragma once

#include "codecs/auto/grid.h"
#include "kernels/quantize.h"
#include "kernels/range_coder.h"

namespace shoestring {

// Steps outside these bounds are moved inside.
inline constexpr int kMaxStepExponent = 1020;

struct Scale {
  double step;
  Centroids centroids;
};

// Writes the step with only as many digits as the grid's highest level can tell apart.
void write_scale(RangeEncoder& out, double step, const Grid& grid);
Scale read_scale(RangeDecoder& in);

}  // namespace shoestring
