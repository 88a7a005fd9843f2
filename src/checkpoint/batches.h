// Coding a checkpoint's jobs a batch at a time, so that memory does not grow with their number.
#pragma once

#include <cstdint>

#include "checkpoint/heap.h"
#include "shoestring/options.h"

namespace shoestring {

// Meets `limit` much as `fit_cap` would on all jobs at once, and writes them. Returns their cost.
uint64_t write_within(Heap& heap, Jobs jobs, uint64_t limit, Effort effort, int threads);

}  // namespace shoestring
