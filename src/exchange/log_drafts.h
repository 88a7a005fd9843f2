// Drafts of the logarithms of other drafts, which have no negative value.
#pragma once

#include "base/memory.h"
#include "exchange/draft.h"

namespace shoestring {

// Against the logarithms of its base, if those are of use. If it has a residual, `room` is given
// its values plus that, and must outlive the result.
Draft in_logarithms(const Draft& draft, Buffer<uint8_t>& room);

// With no base, and raised to `height` octaves above the median of a sample of them.
Draft above_floor(const Draft& draft, double height);

// Gives each original the entry and the code of its logarithms.
void move_code(Drafts logarithms, Drafts originals);

}  // namespace shoestring
