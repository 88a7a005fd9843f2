// The fastest form of a sparse grid: Rice-coded gaps and levels, and raw signs.
#pragma once

#include "codecs/auto/walk.h"
#include "kernels/range_coder.h"

namespace shoestring {

void write_rice(RangeEncoder& out, const Grid& grid, const Contexts& contexts);
Nonzeros read_rice(RangeDecoder& in, const Tile& tile, const Contexts& contexts,
                   Centroids centroids);

}  // namespace shoestring
