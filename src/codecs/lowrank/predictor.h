// Predicting a factor's line from earlier ones. The columns of a layer that sees an image are its
// pixels, and those of a convolution are its taps, and in both neighbours move together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/lowrank/matrix.h"
#include "codecs/lowrank/product.h"
#include "kernels/range_coder.h"

namespace shoestring {

struct Tap {
  static constexpr int kWeightBits = 5;  // after the point

  size_t lag;  // how many lines back
  int16_t weight;

  float real_weight() const { return static_cast<float>(weight) / (1 << kWeightBits); }
};

struct Predictor {
  std::vector<Tap> taps;

  // Writes a value for each component, from lines of `factor` before `line`.
  void predict(const Factor& factor, size_t line, int16_t* out) const;
  // Writes what the same prediction leaves of a line.
  void subtract(const Matrix& matrix, size_t line, size_t rank, float* out) const;
};

// The taps that pay for themselves, often none. `scales` turn each column into steps.
Predictor choose_predictor(const Matrix& matrix, std::span<const float> scales, bool prefers_speed);

void write_predictor(RangeEncoder& out, const Predictor& predictor);
Predictor read_predictor(RangeDecoder& in);

}  // namespace shoestring
