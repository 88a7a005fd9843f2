// The one pass over all values that comes before any coding.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

enum class Purpose : uint8_t {
  kPlain,     // a draft that will be lossless anyway may pass as finite when it is not
  kFeedback,  // none may
  kBudget,    // and drafts are sampled, for their forecasts and lossless floors
};

// Finds which drafts are changed, finite and nonnegative.
void survey(Drafts drafts, Purpose purpose, int threads);

// Samples what its product leaves of each draft that has one.
void survey_remainders(Drafts drafts, int threads);

}  // namespace shoestring
