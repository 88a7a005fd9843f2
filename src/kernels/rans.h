// Interleaved rANS over bytes, each coded with the fixed distribution of its context.
//
// Symbol i belongs to state i % kRansStates, whatever the vector width. The stream is 16-bit words
// followed by the states; the decoder starts from the states and reads the words backwards.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shoestring/tensor.h"

namespace shoestring {

inline constexpr size_t kRansStates = 32;
inline constexpr int kRansBits = 12;
inline constexpr int32_t kRansTotal = 1 << kRansBits;
inline constexpr int32_t kRansFloor = 1 << 15;  // states lie in [kRansFloor, 2^31)

// One context's frequency for each symbol. They sum to kRansTotal.
using Frequencies = std::array<uint16_t, 256>;

// Every symbol must have a frequency above 0 in its context.
Bytes rans_encode(std::span<const Frequencies> tables, const uint8_t* contexts,
                  const uint8_t* symbols, size_t count);

// Throws CorruptPacket unless `stream` holds exactly `count` symbols.
void rans_decode(std::span<const Frequencies> tables, const uint8_t* contexts, ByteSpan stream,
                 size_t count, uint8_t* symbols);

namespace scalar {
Bytes rans_encode(std::span<const Frequencies> tables, const uint8_t* contexts,
                  const uint8_t* symbols, size_t count);
void rans_decode(std::span<const Frequencies> tables, const uint8_t* contexts, ByteSpan stream,
                 size_t count, uint8_t* symbols);
}  // namespace scalar

}  // namespace shoestring
