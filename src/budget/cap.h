// Sharing a cap on bytes among tensors.
#pragma once

#include <cstdint>

#include "budget/job.h"

namespace shoestring {

// Codes budgeted jobs with the least error that costs at most `limit`.
void fit_cap(Jobs jobs, uint64_t limit, Effort effort, int threads);

// Whether more is left over than a search would leave: the tensors have nothing more to say.
bool leaves_bytes_unused(uint64_t cost, uint64_t limit);

// Rounded down, and never more than `bytes`.
uint64_t fraction_of(uint64_t bytes, double fraction);

}  // namespace shoestring
