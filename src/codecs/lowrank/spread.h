// How widely a factor's levels spread, by line and by component, and what that costs.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "codecs/classes.h"
#include "codecs/lowrank/matrix.h"
#include "codecs/lowrank/predictor.h"

namespace shoestring {

inline constexpr int kMaxComponentScore = 128;

// A level's bell has the width of its line's score plus its component's.
struct Spread {
  Classes lines;
  std::vector<int> components;
  size_t shape = 0;

  int width(size_t line_class, size_t component) const {
    return lines.scores[line_class] + components[component];
  }
};

// From what the predictor leaves of the matrix, whose columns `scales` turn into steps.
Spread measure_spread(const Matrix& matrix, std::span<const float> scales,
                      const Predictor& predictor);

// The bits and the squared error for each value, if values have this variance. All is in steps. The
// formulas are fitted to the quantizer and its bells.
double bits_at(double variance);
double noise_at(double variance);

}  // namespace shoestring
