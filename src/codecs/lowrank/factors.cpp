#include "codecs/lowrank/factors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "codecs/lowrank/factor.h"
#include "codecs/lowrank/linear_algebra.h"

namespace shoestring {
namespace {

// No line is longer than 2^14, so that no dot product of two comes near 2^31.
constexpr int kLengthBits = 14;
// The exponent is written as its distance from -32, near which most updates have it.
constexpr int kUsualExponent = 32;

// The factor with fewer lines comes first, as the other can better make up for its errors.
std::pair<Axis, Axis> in_order(size_t rows, size_t columns) {
  return rows <= columns ? std::pair(kRows, kColumns) : std::pair(kColumns, kRows);
}

double longest_line(const Matrix& matrix, std::span<const double> weights) {
  const std::vector<float> scales(weights.begin(), weights.end());
  std::array<float, kMaxRank> weighted;
  float longest = 0;
  for (size_t line = 0; line < matrix.rows(); ++line) {
    for (size_t k = 0; k < scales.size(); ++k) weighted[k] = matrix[line][k] * scales[k];
    longest = std::max(longest, dot(weighted.data(), weighted.data(), scales.size()));
  }
  return std::sqrt(longest);
}

std::vector<float> inverses_of(std::span<const double> weights) {
  std::vector<float> units;
  for (const double weight : weights) units.push_back(static_cast<float>(1 / weight));
  return units;
}

Matrix as_reals(const Factor& factor, std::span<const double> weights) {
  const std::vector<float> units = inverses_of(weights);
  Matrix reals(factor.lines, units.size());
  for (size_t line = 0; line < reals.rows(); ++line) {
    for (size_t k = 0; k < units.size(); ++k)
      reals[line][k] = static_cast<float>(factor[line][k]) * units[k];
  }
  return reals;
}

// The second factor that best suits the first as it was quantized.
struct Fit {
  Fit(const Subspace& subspace, const Matrix& first, Axis first_axis, Axis second_axis) {
    Matrix overlaps = dot_columns(subspace.vectors[first_axis], first);
    for (size_t i = 0; i < overlaps.rows(); ++i) {
      const double strength = i < subspace.strengths.size() ? subspace.strengths[i] : 0;
      for (float& value : std::span(overlaps[i], first.columns())) {
        value *= static_cast<float>(strength);
      }
    }
    const Matrix gram = gram_of(first);
    const Matrix mixture = solve(gram, overlaps);
    second = times(subspace.vectors[second_axis], mixture);
    for (size_t i = 0; i < overlaps.rows(); ++i) {
      energy += dot(mixture[i], overlaps[i], first.columns());
    }
    for (size_t k = 0; k < first.columns(); ++k) squared_lengths.push_back(gram[k][k]);
  }

  // What quantizing the second factor adds to the error.
  double noise(const Factor& quantized, std::span<const double> weights) const {
    const std::vector<float> units = inverses_of(weights);
    std::vector<float> sums(squared_lengths.size());
    for (size_t line = 0; line < second.rows(); ++line) {
      for (size_t k = 0; k < sums.size(); ++k) {
        const float miss = second[line][k] - (static_cast<float>(quantized[line][k]) * units[k]);
        sums[k] += miss * miss;
      }
    }
    return std::inner_product(sums.begin(), sums.end(), squared_lengths.begin(), 0.0);
  }

  Matrix second;
  double energy = 0;                    // that the two total for
  std::vector<double> squared_lengths;  // of the first factor's columns
};

std::shared_ptr<const Product> product_of(Axis first_axis, Factor first, Factor second,
                                          int exponent) {
  if (first_axis != kRows) std::swap(first, second);
  return std::make_shared<const Product>(std::move(first), std::move(second), exponent);
}

size_t next_rank(RangeDecoder& in, const Tiling& tiling) {
  return in.number(std::min({kMaxRank, tiling.rows(), tiling.columns()}) - 1) + 1;
}

}  // namespace

CodedFactors encode_factors(const Subspace& subspace, size_t rank, double step,
                            bool prefers_speed) {
  const auto [first_axis, second_axis] =
      in_order(subspace.vectors[kRows].rows(), subspace.vectors[kColumns].rows());
  RangeEncoder out;
  out.number(rank - 1);

  // The first factor carries the strengths, so that its components all have one step.
  const Matrix& vectors = subspace.vectors[first_axis];
  std::vector<double> weights(subspace.strengths.begin(),
                              subspace.strengths.begin() + static_cast<ptrdiff_t>(rank));
  const double most = std::ldexp(1.0, kLengthBits) / longest_line(vectors, weights);
  std::vector<double> steps(rank, step_under(step * most));
  const double scale = std::min(steps[0] / step, most);
  for (double& weight : weights) weight *= scale;
  Factor first = write_factor(out, vectors, weights, steps, prefers_speed);

  const Fit fit(subspace, as_reals(first, weights), first_axis, second_axis);
  for (double& weight : weights) weight = 1 / weight;
  const double longest = longest_line(fit.second, weights);
  const int shift = longest > 0 ? kLengthBits - 1 - std::ilogb(longest) : 0;
  for (size_t k = 0; k < rank; ++k) {
    weights[k] = std::ldexp(weights[k], shift);
    steps[k] = step * weights[k] / std::sqrt(fit.squared_lengths[k]);
  }
  Factor second = write_factor(out, fit.second, weights, steps, prefers_speed);
  const double noise = fit.noise(second, weights);

  const int exponent =
      std::clamp(subspace.exponent - shift, -kMaxProductExponent, kMaxProductExponent);
  out.signed_number(exponent + kUsualExponent);
  const double left = std::max(subspace.energy - fit.energy, 0.0) + noise;
  return {out.finish(), product_of(first_axis, std::move(first), std::move(second), exponent),
          left};
}

size_t read_rank(ByteSpan bytes, const Tiling& tiling) {
  RangeDecoder in(bytes);
  return next_rank(in, tiling);
}

std::shared_ptr<const Product> decode_factors(ByteSpan bytes, const Tiling& tiling) {
  const std::array lines = {tiling.rows(), tiling.columns()};
  const auto [first_axis, second_axis] = in_order(lines[kRows], lines[kColumns]);
  RangeDecoder in(bytes);
  const size_t rank = next_rank(in, tiling);
  Factor first = read_factor(in, lines[first_axis], rank);
  Factor second = read_factor(in, lines[second_axis], rank);
  const int exponent = in.signed_number(2 * kMaxProductExponent) - kUsualExponent;
  if (std::abs(exponent) > kMaxProductExponent) throw_malformed("a product's unit is out of range");
  in.finish();
  return product_of(first_axis, std::move(first), std::move(second), exponent);
}

}  // namespace shoestring
