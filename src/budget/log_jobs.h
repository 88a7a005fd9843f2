// Jobs of the logarithms of other jobs, which have no negative value.
#pragma once

#include "base/memory.h"
#include "budget/job.h"

namespace shoestring {

// Against the logarithms of its base, if those are of use. If it has a residual, `room` is given
// its values plus that, and must outlive the result.
TensorJob in_logarithms(const TensorJob& job, Buffer<uint8_t>& room);

// With no base, and raised to `height` octaves above the median of a sample of them.
TensorJob above_floor(const TensorJob& job, double height);

// Gives each original the entry and the code of its logarithms.
void move_code(Jobs logarithms, Jobs originals);

}  // namespace shoestring
