// Rough sizes and errors of a tile at any step, from histograms of a sample of its differences.
//
// Searches steer by a forecast, and correct it with real encodings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/auto/histogram.h"
#include "codecs/tiling.h"

namespace shoestring {

class Forecast {
 public:
  // Every how many values to sample, so as to meet all rows and all columns.
  static size_t stride(const Tile& tile);

  Forecast() = default;
  // `sample` holds the bins of every `stride(tile)`th difference, `peak` is the largest of them
  // all.
  Forecast(const Tile& tile, size_t value_size, std::span<const uint16_t> sample, double peak);

  double peak() const { return peak_; }
  double bytes(double step) const;
  // The bytes that one sampled value stands for.
  double grain() const { return 2 * weight_; }
  // The sum of squared errors, each divided by `unit` first.
  double error(double step, double unit) const;

 private:
  std::vector<Histogram> contexts_;
  double weight_ = 1;
  double verbatim_bits_ = 0;
  double peak_ = 0;
};

}  // namespace shoestring
