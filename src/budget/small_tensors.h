// Keeping small tensors whole under a cap, where the least squared error would round them away.
#pragma once

#include <cstdint>
#include <vector>

#include "budget/job.h"

namespace shoestring {

// The small jobs that have no base and no negative value, as far as `try_relative` is sure to
// find room for them. Such are scales, deviations and a norm's weight, whose values multiply
// others.
std::vector<TensorJob*> choose_scales(Jobs jobs, uint64_t limit);

// Gives every value the finest relative precision that is worth its part of `limit`, and one that
// is fine enough to show the usual change from the base. Returns false if none is.
bool try_relative(Jobs jobs, uint64_t limit, int threads);

// For scales that `try_relative` has coded: the finest relative precision that fits all of `limit`.
void refine_relative(Jobs scales, uint64_t limit, int threads);

// Sets the `coarsest_step` of small jobs by their own differences, the smallest first, for as
// long as that takes a small part of `limit`.
void limit_steps(Jobs jobs, uint64_t limit);

}  // namespace shoestring
