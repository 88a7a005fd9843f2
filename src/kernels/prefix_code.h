// A Huffman code for a small alphabet: a little larger than the adaptive coder, and ten times
// faster.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/range_coder.h"

namespace shoestring {

// `counts` has 2 to 16 symbols' counts.
void write_prefix_code(RangeEncoder& out, std::span<const uint32_t> counts,
                       std::span<const uint8_t> symbols);
void read_prefix_code(RangeDecoder& in, size_t alphabet, std::span<uint8_t> symbols);

}  // namespace shoestring
