// Two signed integers in one word: a fine one in the upper 24 bits, and a coarse one in the rest.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoestring {

inline constexpr int kFineBits = 24;
inline constexpr int kCoarseBits = 8;

// A factor for each of the two.
struct PairScales {
  float fine;
  float coarse;
};

// Multiplies finite values by their factors, rounds halves away from 0, and clamps.
void write_pairs(const float* fine, const float* coarse, PairScales scales, size_t count,
                 int32_t* words);

// out = fine * scales.fine + coarse * scales.coarse
void mix_pairs(const int32_t* words, PairScales scales, size_t count, float* out);

// All values are below 2 to the power of this. It is 129 if one is a NaN or an infinity.
int peak_exponent(const float* values, size_t count);

namespace scalar {
void write_pairs(const float* fine, const float* coarse, PairScales scales, size_t count,
                 int32_t* words);
void mix_pairs(const int32_t* words, PairScales scales, size_t count, float* out);
int peak_exponent(const float* values, size_t count);
}  // namespace scalar

}  // namespace shoestring
