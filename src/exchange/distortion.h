// The true error of coded drafts, found by decoding them.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

// The largest difference in any of the drafts.
double peak_of(Drafts drafts);

// The sum of squared errors, in units of that peak, where they can neither overflow nor all vanish.
// A draft counts once for each of its uses.
double squared_error(Drafts drafts, int threads);

}  // namespace shoestring
