// Finding the step at which tensors fill a number of bytes.
#pragma once

#include <cstdint>
#include <span>

#include "budget/job.h"

namespace shoestring {

enum class Steps : uint8_t {
  kShared,        // one in units of each job's `scale`, for the least summed squared error
  kProportional,  // each job's in proportion to its own differences
};

// Codes budgeted jobs with the auto codec so that they cost just under `limit`.
void fill_with_auto(Jobs jobs, Steps steps, uint64_t limit, int threads);

// The same for jobs that hold no tiles but may hold factors, which count and must fit. Their
// steps keep the proportions of `scales`.
void fill_tiles(Jobs jobs, std::span<const double> scales, uint64_t limit, int threads);

}  // namespace shoestring
