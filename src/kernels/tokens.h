// Signed numbers as a byte for an entropy coder, and bits that travel as they are.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace shoestring {

constexpr uint64_t magnitude_of(int64_t distance) {
  const auto sign = static_cast<uint64_t>(distance >> 63);
  return (static_cast<uint64_t>(distance) ^ sign) - sign;
}

constexpr int64_t with_sign(uint64_t magnitude, bool negative) {
  const uint64_t sign = 0 - static_cast<uint64_t>(negative);
  return static_cast<int64_t>((magnitude ^ sign) - sign);
}

// A distance as a byte that holds its sign, its size and its first few bits, and the other bits.
struct Token {
  // The bits after the leading one that a token holds: as many as keep it within a byte.
  static constexpr int precision(size_t value_size) { return value_size == 8 ? 1 : 2; }

  static constexpr Token of(int64_t distance, int precision) {
    const uint64_t magnitude = magnitude_of(distance);
    const int low_bits = 63 - precision - std::countl_zero(magnitude | (uint64_t{1} << precision));
    const uint64_t bucket = static_cast<uint64_t>(low_bits << precision) + (magnitude >> low_bits);
    return {static_cast<uint8_t>((2 * bucket) - (distance < 0 ? 1 : 0)), low_bits,
            magnitude & ((uint64_t{1} << low_bits) - 1)};
  }

  uint8_t symbol;
  int low_bits;
  uint64_t rest;
};

// `Token::of` for the distances between values of at most four bytes, field by field.
void take_tokens(const int32_t* distances, size_t count, uint8_t* symbols, uint8_t* low_bits,
                 uint32_t* rests);

namespace scalar {
void take_tokens(const int32_t* distances, size_t count, uint8_t* symbols, uint8_t* low_bits,
                 uint32_t* rests);
}  // namespace scalar

}  // namespace shoestring
