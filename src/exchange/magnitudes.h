// Meeting a packet's budget where some tensors are second moments or scales.
#pragma once

#include <cstdint>
#include <optional>

#include "exchange/draft.h"

namespace shoestring {

enum class Magnitude : uint8_t { kNone, kSecondMoment, kScale };

// By the name and the role of a surveyed draft.
Magnitude classify_magnitude(const Draft& draft);

// As `fit_cap`, but those go by their logarithms, which adds `header_bytes` to the packet. If the
// limit is too low for that, it returns how many bytes they take, and the drafts are of no use.
std::optional<uint64_t> fit_cap_with_magnitudes(Drafts drafts, uint64_t limit,
                                                uint64_t header_bytes, Effort effort, int threads);

// As `fit_snr`, likewise.
void fit_snr_with_magnitudes(Drafts drafts, double snr, Effort effort, int threads);

// For a packet of `bare` bytes without those among the drafts, which take `least`.
[[noreturn]] void throw_too_small_for_magnitudes(uint64_t cap, uint64_t bare, uint64_t least,
                                                 Drafts drafts);

}  // namespace shoestring
