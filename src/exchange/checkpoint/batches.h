// Coding a checkpoint's drafts a batch at a time, so that memory does not grow with their number.
#pragma once

#include <cstdint>

#include "exchange/checkpoint/heap.h"
#include "shoestring/options.h"

namespace shoestring {

// Meets `limit` much as `fit_cap` would on all drafts at once, and writes them. Returns their cost.
uint64_t write_within(Heap& heap, Drafts drafts, uint64_t limit, Effort effort, int threads);

}  // namespace shoestring
