// Meeting a floor on each tensor's signal-to-noise ratio.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

// Codes each negotiable draft in the fewest bytes that keep its difference at `snr` dB or above,
// judged on what the receiver decodes.
void fit_snr(Drafts drafts, double snr, Effort effort, int threads);

}  // namespace shoestring
