// Meeting a floor on each tensor's signal-to-noise ratio.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

// Codes each negotiable draft in the fewest bytes that keep its difference at `snr` dB or above,
// judged on what the receiver decodes.
void fit_snr(Drafts drafts, double snr, Effort effort, int threads);

// The most `squared_error` that meets the floor. It clears the draft.
double error_allowed(Draft& draft, double snr, int threads);

}  // namespace shoestring
