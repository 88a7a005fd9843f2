// How many values there are of each magnitude, sixteen bins to an octave.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shoestring {

class Histogram {
 public:
  // Bin 0 stands for zero.
  static uint16_t bin_of(double value) {
    return static_cast<uint16_t>((std::bit_cast<uint64_t>(value) >> 48) & 0x7FFF);
  }

  // Each bin in the sample stands for `weight` of `count` values. Any others are zeros.
  Histogram(std::span<const uint16_t> sample, double weight, size_t count);

  double count() const { return count_; }
  double count_above(double magnitude) const;
  // The sum of the squares of the values below `magnitude`, each divided by `unit` first.
  double squares_below(double magnitude, double unit) const;

 private:
  struct Bin {
    uint16_t bin;
    float at_least;  // the number of values in this bin or above
  };

  std::vector<Bin> bins_;  // ascending, without the empty ones
  double count_;
};

}  // namespace shoestring
