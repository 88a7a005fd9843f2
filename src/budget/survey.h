// The one pass over all values that comes before any coding.
#pragma once

#include <cstdint>

#include "budget/job.h"

namespace shoestring {

enum class Forecasts : uint8_t { kSkipped, kTaken };

// Gives each job its Survey. If nothing would come of knowing, as for a tensor that is lossless and
// has no feedback, it may pass as finite when it is not.
void survey_jobs(Jobs jobs, Forecasts forecasts, int threads);

// Samples what its product leaves of each job that has one.
void survey_remainders(Jobs jobs, int threads);

}  // namespace shoestring
