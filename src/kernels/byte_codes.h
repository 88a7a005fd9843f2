// Finite values to one-byte codes and back.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace shoestring {

using Codebook = std::array<float, 256>;

// Even levels: a value's code is (value - origin) * scale + offset, kept within `first` and `last`
// and then rounded down.
template <class Real>
struct Ladder {
  Real origin;
  Real scale;
  Real offset;
  Real first;
  Real last;

  uint8_t code_of(float value) const {
    return static_cast<uint8_t>(std::clamp(((value - origin) * scale) + offset, first, last));
  }
};

// Takes one ladder for values below zero and one for those above. Zeros get `zero`.
template <class Real>
struct Ladders {
  Ladder<Real> negative;
  Ladder<Real> positive;
  uint8_t zero;
};

void climb(const float* values, size_t count, const Ladders<float>& ladders, uint8_t* codes);

// Levels that are even within each of several stretches of magnitudes, and sparser in each than in
// the one below. A magnitude's level is the least that any stretch gives it, rounded down.
struct Stretch {
  float start;  // a smaller magnitude is given `under`
  float under;
  float scale;  // any other is given magnitude * scale + offset
  float offset;
};

// A value is first divided by `divisor`. Its code is 127 plus or minus its level, except that one
// above `top` has 255, and of the rest only one below `bottom` has 0.
struct Stretches {
  std::array<Stretch, 7> stretches;
  float bottom;
  float top;
};

void climb(const float* values, size_t count, float divisor, const Stretches& rule, uint8_t* codes);

// Plain loads are faster than gathers.
void look_up(const uint8_t* codes, size_t count, const Codebook& codebook, float* values);

namespace scalar {

template <class Real>
void climb(const float* values, size_t count, const Ladders<Real>& ladders, uint8_t* codes) {
  for (size_t i = 0; i < count; ++i) {
    const Ladder<Real>& ladder = values[i] < 0 ? ladders.negative : ladders.positive;
    codes[i] = values[i] == 0 ? ladders.zero : ladder.code_of(values[i]);
  }
}

void climb(const float* values, size_t count, float divisor, const Stretches& rule, uint8_t* codes);

}  // namespace scalar
}  // namespace shoestring
