// The one pass over all values that comes before any coding.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

// Finds which drafts are changed, finite and nonnegative. With `for_budget` it also samples them,
// for their forecasts and lossless floors.
void survey(Drafts drafts, bool for_budget, int threads);

// Samples what its product leaves of each draft that has one.
void survey_remainders(Drafts drafts, int threads);

}  // namespace shoestring
