// Values in units of the step to one-byte tokens, and back.
//
// A value's level is floor(|value| + rounding), at most kTopLevel. Its token is 2 * bucket, less 1
// if the value is negative and the level is not 0. Levels 0 to 7 are their own buckets. Large ones
// share four buckets to an octave, so they are also kept apart.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/difference.h"

namespace shoestring {

// The usual rounding. Falling short of 0.5 widens the zero bin, which saves more in bits than it
// adds in error.
inline constexpr float kRounding = 0.38F;

inline constexpr int32_t kTopLevel = 1 << 24;
inline constexpr int32_t kFirstLargeBucket = 8;
inline constexpr int32_t kLastBucket = 92;
inline constexpr uint8_t kFirstLargeToken = (2 * kFirstLargeBucket) - 1;
inline constexpr size_t kTokenCount = (2 * kLastBucket) + 1;

// A large level's bucket is its exponent and top two mantissa bits, less this.
inline constexpr int32_t kBucketBias = (std::bit_cast<int32_t>(8.0F) >> 21) - kFirstLargeBucket;

constexpr int32_t bucket_of_level(int32_t level) {
  if (level < kFirstLargeBucket) return level;
  return (std::bit_cast<int32_t>(static_cast<float>(level)) >> 21) - kBucketBias;
}
constexpr int32_t bucket_of_token(uint8_t token) { return (token + 1) >> 1; }
constexpr bool is_negative(uint8_t token) { return (token & 1) != 0; }

// Value i of a row is rounded with the float whose bits are `start - i * fall`.
struct Rounding {
  int32_t start;
  int32_t fall;
};

struct Tally {
  // Caps each term of `levels` and the column sums. The top level, a mere marker, counts as 2.
  static constexpr int32_t kLevelCap = 1 << 17;

  int32_t levels = 0;
  int32_t nonzeros = 0;
  size_t large = 0;

  bool operator==(const Tally&) const = default;
};

// Quantizes a row of at most 2048 values. Adds each level to its column's sum, and writes the large
// levels in order to `large`, which needs room for `count`.
Tally quantize(Differences row, size_t count, Rounding rounding, uint8_t* tokens,
               uint32_t* column_sums, int32_t* large);

// How far values lie above their levels, summed for level 1 and for the others short of the top.
// The sums are integers, so they do not depend on the order of summing.
struct Excess {
  static constexpr float kUnit = 1024;

  int32_t ones = 0;
  int32_t of_ones = 0;
  int32_t others = 0;
  int32_t of_others = 0;

  bool operator==(const Excess&) const = default;
};

Excess sum_excess(Differences row, const uint8_t* tokens, size_t count);

// Where the values of a level lie on average, relative to the level.
struct Centroids {
  float one = 0;
  float others = 0;

  float place(float level, bool negative) const {
    const float magnitude = level + (level == 1 ? one : others);
    return negative ? -magnitude : magnitude;
  }
};

// Right for all but large tokens, whose values the caller must fill in.
void dequantize(const uint8_t* tokens, size_t count, Centroids centroids, float* values);

namespace scalar {
Tally quantize(Differences row, size_t count, Rounding rounding, uint8_t* tokens,
               uint32_t* column_sums, int32_t* large);
Excess sum_excess(Differences row, const uint8_t* tokens, size_t count);
void dequantize(const uint8_t* tokens, size_t count, Centroids centroids, float* values);
}  // namespace scalar

}  // namespace shoestring
