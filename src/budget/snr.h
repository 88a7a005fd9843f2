// Meeting a floor on each tensor's signal-to-noise ratio.
#pragma once

#include "budget/job.h"

namespace shoestring {

// Codes each budgeted job in the fewest bytes that keep its difference at `snr` dB or above,
// judged on what the receiver decodes.
void fit_snr(Jobs jobs, double snr, Effort effort, int threads);

// The most `squared_error` that meets the floor. It clears the job.
double error_allowed(TensorJob& job, double snr, int threads);

}  // namespace shoestring
