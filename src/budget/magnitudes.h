// Meeting a packet's budget where some tensors are second moments or scales.
#pragma once

#include <cstdint>
#include <optional>

#include "budget/job.h"

namespace shoestring {

enum class Magnitude : uint8_t { kNone, kSecondMoment, kScale };

// By the name and the role of a surveyed job.
Magnitude classify_magnitude(const TensorJob& job);

// As `fit_cap`, but those go by their logarithms, which adds `header_bytes` to the packet. If the
// limit is too low for that, it returns how many bytes they take, and the jobs are of no use.
std::optional<uint64_t> fit_cap_with_magnitudes(Jobs jobs, uint64_t limit, uint64_t header_bytes,
                                                Effort effort, int threads);

// As `fit_snr`, likewise.
void fit_snr_with_magnitudes(Jobs jobs, double snr, Effort effort, int threads);

// For a packet of `bare` bytes without those among the jobs, which take `least`.
[[noreturn]] void throw_too_small_for_magnitudes(uint64_t cap, uint64_t bare, uint64_t least,
                                                 Jobs jobs);

}  // namespace shoestring
