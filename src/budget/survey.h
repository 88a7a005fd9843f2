// The one pass over all values that comes before any coding.
#pragma once

#include "budget/job.h"

namespace shoestring {

enum class Purpose : uint8_t {
  kPlain,     // a job that will be lossless anyway may pass as finite when it is not
  kFeedback,  // none may
  kBudget,    // and jobs are sampled, for their forecasts and lossless floors
};

// Finds which jobs are changed, finite and nonnegative.
void survey(Jobs jobs, Purpose purpose, int threads);

// Samples what its product leaves of each job that has one.
void survey_remainders(Jobs jobs, int threads);

}  // namespace shoestring
