// Finding tensors that need to be sent only once.
#pragma once

#include "budget/job.h"

namespace shoestring {

// Ties each changed job to an earlier one with the same values, base, residual and recipe. It
// goes by content, because tied weights lose their shared memory in files, copies and device
// transfers.
void tie_equal_jobs(Jobs jobs);

}  // namespace shoestring
