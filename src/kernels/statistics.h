// Summaries of finite values, from which quantizers take their scales.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace shoestring {

// Sums of the distances from a centre, and of their squares. Their rounding depends on the CPU.
struct Moments {
  double sum = 0;
  double squares = 0;

  void merge(const Moments& other) {
    sum += other.sum;
    squares += other.squares;
  }
};

Moments moments_of(const float* values, size_t count, float centre);

// Bounds of no values at all are infinite, with `low` above `high`.
struct Bounds {
  float low = HUGE_VALF;
  float high = -HUGE_VALF;

  bool empty() const { return low > high; }
  void merge(const Bounds& other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
  }
  bool operator==(const Bounds&) const = default;
};

Bounds bounds_of(const float* values, size_t count);
// Of the values above `floor`, once each is multiplied by `sign`, which is 1 or -1.
Bounds bounds_above(const float* values, size_t count, float sign, float floor);

namespace scalar {
Moments moments_of(const float* values, size_t count, float centre);
Bounds bounds_above(const float* values, size_t count, float sign, float floor);
}  // namespace scalar

}  // namespace shoestring
