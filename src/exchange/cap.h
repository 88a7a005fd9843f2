// Sharing a cap on bytes among tensors.
#pragma once

#include <cstdint>

#include "exchange/draft.h"

namespace shoestring {

// Codes negotiable drafts with the least error that costs at most `limit`.
void fit_cap(Drafts drafts, uint64_t limit, Effort effort, int threads);

}  // namespace shoestring
