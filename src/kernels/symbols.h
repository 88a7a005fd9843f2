// Many bytes, entropy coded by rANS with tables that are fitted to them and travel with them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/range_coder.h"

namespace shoestring {

// One context's count of each symbol.
using Counts = std::array<uint32_t, 256>;

// `contexts` holds a number below `context_count` for each symbol. There are at most 2^21 symbols.
// Many are counted by a sample, but every symbol that occurs gets a count above 0.
std::vector<Counts> count_symbols(const uint8_t* symbols, const uint8_t* contexts, size_t count,
                                  size_t context_count);

// What an ideal coder would spend on these symbols, the table aside.
double entropy_bits(const Counts& counts);

void write_symbols(RangeEncoder& out, std::span<const Counts> counts, const uint8_t* symbols,
                   const uint8_t* contexts, size_t count);

// Every symbol that comes out is below `alphabet`.
void read_symbols(RangeDecoder& in, size_t alphabet, size_t context_count, const uint8_t* contexts,
                  size_t count, uint8_t* symbols);

}  // namespace shoestring
