// What a packet may ask of a reader for its tensors that have no twin in a base. The others are of
// a size that the reader chose. All of these throw Unsupported, and take time by the number of
// entries alone. docs/reference/limits.md has the reasons.
#pragma once

#include <cstdint>
#include <span>

#include "decode/decoder.h"

namespace shoestring {

void check_decoded_size(double nbytes, uint64_t max_decoded_bytes);

// A few bytes of factors could otherwise ask for hours of multiplying.
void check_decoding_work(std::span<const ReadEntry> entries, uint64_t max_decoded_bytes);

// Both, for the entries of a bound packet whose sizes the reader's own base does not set.
void check_limits(const Packet& packet, SparseTiles sparse, uint64_t max_decoded_bytes);

}  // namespace shoestring
