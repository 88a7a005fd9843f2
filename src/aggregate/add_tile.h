// Adding one checked tile to its tensor's mean.
#pragma once

#include <cstddef>

#include "aggregate/mean.h"
#include "decode/checked_tile.h"

namespace shoestring {

// `pieces_added` starts at 0. If this throws bad_alloc, a second call adds the rest.
void add_tile(const CodedTile& coded, const KeptChanges& kept, Mean& mean, size_t& pieces_added);

}  // namespace shoestring
