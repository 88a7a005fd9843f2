// Coding jobs with a codec and a tolerance that are given, where nothing is searched.
#pragma once

#include <cstdint>
#include <functional>

#include "budget/job.h"

namespace shoestring {

// Codes the jobs with one codec and tolerance, if together they cost at most `limit` that way.
// If not, it stops early and leaves them as they were.
bool try_codec(Jobs jobs, CodecId codec, double tolerance, uint64_t limit, int threads);
// The same with a tolerance for each.
bool try_codec(Jobs jobs, CodecId codec, const std::function<double(const TensorJob&)>& tolerance,
               uint64_t limit, int threads);

// False only where the survey shows that it is hopeless.
bool may_fit_exactly(Jobs jobs, uint64_t limit);

// As `try_codec` with the lossless codec, which it does not even start where that is hopeless.
bool try_exact(Jobs jobs, uint64_t limit, int threads);

// Codes the jobs losslessly, each in no more than its own bytes and one.
void code_exactly(Jobs jobs, int threads);

}  // namespace shoestring
