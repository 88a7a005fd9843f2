// A value's context is the sum of the scores of its row's class and its column's.
#pragma once

#include "codecs/auto/grid.h"
#include "codecs/classes.h"
#include "kernels/range_coder.h"

namespace shoestring {

struct Contexts {
  Classes rows;
  Classes columns;
};

// Classes go by mean level. The grid has a nonzero one.
Contexts choose_contexts(const Grid& grid);

void write_contexts(RangeEncoder& out, const Contexts& contexts, bool adaptive);
Contexts read_contexts(RangeDecoder& in, const Tile& tile, bool adaptive);

}  // namespace shoestring
