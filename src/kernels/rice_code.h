// A Rice code whose parameter follows the numbers, laid out to decode without a branch for each.
//
// The unary parts and the low bits are separate sections, and the parameters are in the head.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/memory.h"
#include "kernels/range_coder.h"

namespace shoestring {

// The numbers are below 2^24.
void write_rice_code(RangeEncoder& out, std::span<const uint32_t> numbers);

// The numbers that come out are below 2^31.
Buffer<uint32_t> read_rice_code(RangeDecoder& in, size_t count);

}  // namespace shoestring
