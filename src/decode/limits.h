// What a packet may ask of a reader for its tensors that have no twin in a base. The others are of
// a size that the reader chose. docs/limits.md has the reasons.
#pragma once

#include <cstdint>

#include "packet/read.h"

namespace shoestring {

// Both throw Unsupported, and take time by the number of entries alone.
void check_decoded_size(double nbytes, uint64_t max_decoded_bytes);
void check_decoding_work(const Packet& packet, uint64_t max_decoded_bytes);

}  // namespace shoestring
