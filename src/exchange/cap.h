// Sharing a cap on bytes among tensors.
#pragma once

#include <cstdint>

#include "exchange/draft.h"

namespace shoestring {

// Codes negotiable drafts with the least error that costs at most `limit`.
void fit_cap(Drafts drafts, uint64_t limit, Effort effort, int threads);

// Whether more is left over than a search would leave: the tensors have nothing more to say.
bool is_sated(uint64_t cost, uint64_t limit);

// Rounded down, and never more than `bytes`.
uint64_t fraction_of(uint64_t bytes, double fraction);

}  // namespace shoestring
