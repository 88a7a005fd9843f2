// How many components to look for in each tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "budget/job.h"

namespace shoestring {

// Multiples of kPanel, zero included. They follow what `limit` bytes could buy, within bounds that
// keep time linear in the number of values, and memory under their size as float32.
std::vector<size_t> choose_max_ranks(Jobs jobs, uint64_t limit);

}  // namespace shoestring
