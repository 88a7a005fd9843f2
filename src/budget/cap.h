// Sharing a cap on bytes among tensors.
#pragma once

#include <cstdint>

#include "budget/job.h"

namespace shoestring {

// Codes budgeted jobs with the least error that costs at most `limit`.
void fit_cap(Jobs jobs, uint64_t limit, Effort effort, int threads);

}  // namespace shoestring
