// The true error of coded jobs, found by decoding them.
#pragma once

#include "budget/job.h"

namespace shoestring {

// The largest difference in any of the jobs.
double peak_of(Jobs jobs);

// The sum of squared errors, in units of that peak, where they can neither overflow nor all vanish.
// A job counts once for each of its uses.
double squared_error(Jobs jobs, int threads);

}  // namespace shoestring
