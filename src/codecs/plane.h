// One byte of many words, in whichever of two forms is smaller: entropy coded, or as distances
// from the least byte in a fixed number of bits, which is none for a constant plane.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/range_coder.h"

namespace shoestring {

void write_plane(RangeEncoder& out, const uint8_t* plane, size_t count);
void read_plane(RangeDecoder& in, size_t count, uint8_t* plane);

}  // namespace shoestring
