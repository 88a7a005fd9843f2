// Sharing a checkpoint's budget between its weights and an optimizer's moments.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/heap.h"
#include "shoestring/options.h"

namespace shoestring {

// Codes and writes budgeted jobs so that they add at most `limit` bytes to the packet. If that
// is too few for second moments and scales, it writes nothing and returns how many it takes.
std::optional<uint64_t> write_under_cap(Heap& heap, Jobs jobs, uint64_t limit, Effort effort,
                                        int threads);

// The same for a floor in dB.
void write_above_snr(Heap& heap, Jobs jobs, double snr, Effort effort, int threads);

}  // namespace shoestring
