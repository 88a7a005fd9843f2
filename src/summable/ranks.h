// Sharing a list's words among the tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "summable/plan.h"

namespace shoestring {

// Gives every matrix rank 1, and then raises the ranks of those that `may_grow` evenly, while the
// words last. A matrix goes whole once that takes no more. Throws BudgetTooSmall.
void choose_ranks(SumPlan& plan, const std::vector<bool>& may_grow, uint64_t max_words);

}  // namespace shoestring
