#include "summable/rotation.h"

#include <bit>
#include <cmath>
#include <random>

namespace shoestring {
namespace {

void flip_signs(std::span<float> values, uint64_t seed) {
  std::mt19937_64 random(seed);
  uint64_t bits = 0;
  for (size_t i = 0; i < values.size(); ++i, bits >>= 1) {
    if (i % 64 == 0) bits = random();
    if ((bits & 1) != 0) values[i] = -values[i];
  }
}

// Its own inverse. The size is a power of two.
void hadamard(std::span<float> values) {
  const float scale = 1 / std::sqrt(static_cast<float>(values.size()));
  for (float& value : values) value *= scale;
  for (size_t half = 1; half < values.size(); half *= 2) {
    for (size_t first = 0; first < values.size(); first += 2 * half) {
      for (size_t i = first; i < first + half; ++i) {
        const float other = values[i + half];
        values[i + half] = values[i] - other;
        values[i] += other;
      }
    }
  }
}

// Rotating the head, the tail and the head again spreads any value over a vector of any size.
constexpr uint64_t kPasses = 3;

std::span<float> part_for(uint64_t pass, std::span<float> values) {
  const size_t size = std::bit_floor(values.size());
  return pass % 2 == 0 ? values.first(size) : values.last(size);
}

}  // namespace

void rotate(std::span<float> values, uint64_t seed) {
  for (uint64_t pass = 0; pass < kPasses; ++pass) {
    flip_signs(part_for(pass, values), (seed * kPasses) + pass);
    hadamard(part_for(pass, values));
  }
}

void unrotate(std::span<float> values, uint64_t seed) {
  for (uint64_t pass = kPasses; pass-- > 0;) {
    hadamard(part_for(pass, values));
    flip_signs(part_for(pass, values), (seed * kPasses) + pass);
  }
}

}  // namespace shoestring
