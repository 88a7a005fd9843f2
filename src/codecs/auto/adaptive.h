// The smallest form of a sparse grid: gaps, levels and signs through the adaptive range coder.
#pragma once

#include "codecs/auto/walk.h"
#include "kernels/range_coder.h"

namespace shoestring {

void write_adaptive(RangeEncoder& out, const Grid& grid, const Contexts& contexts);
Nonzeros read_adaptive(RangeDecoder& in, const Tile& tile, const Contexts& contexts,
                       Centroids centroids);

}  // namespace shoestring
