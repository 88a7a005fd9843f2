// Coding values without regard to the base, one byte of each at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codecs/lossless/differences.h"

namespace shoestring {

// Writes byte p of each value's word to `planes[p * stride + i]`. With the sign of a float moved to
// the bottom of its word, the exponent fills the top plane.
void split_into_planes(DType dtype, const void* values, size_t count, uint8_t* planes,
                       size_t stride);

void write_planes(RangeEncoder& out, const Update& update, const Places& places);
Producer read_planes(RangeDecoder& in, const Reference& reference, const Places& places);

}  // namespace shoestring
