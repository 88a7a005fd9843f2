#include "codecs/lowrank/predictor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace shoestring {
namespace {

constexpr size_t kMaxTaps = 8;
constexpr int kLagBits = 6;
constexpr size_t kMaxLag = 1 << kLagBits;
constexpr int kStoredWeightBits = 7;
constexpr int kWeightBias = 1 << (kStoredWeightBits - 1);

using Correlations = std::array<double, kMaxLag + 1>;

// A stretch from the middle of the matrix, with its columns evened out, and the share of its energy
// that quantizing would add as noise.
struct Sample {
  Sample(const Matrix& matrix, std::span<const float> scales, size_t most_values)
      : rank(scales.size()),
        lines(std::min(matrix.rows(), std::max(most_values / rank, 4 * kMaxLag))),
        values(lines * rank) {
    const size_t first = (matrix.rows() - lines) / 2;
    std::vector<float> energies(rank);
    for (size_t line = 0; line < lines; ++line) {
      for (size_t k = 0; k < rank; ++k) {
        const float steps = values[(line * rank) + k] = matrix[first + line][k] * scales[k];
        energies[k] += steps * steps;
      }
    }
    const float floor = static_cast<float>(lines) / 12;
    for (float& energy : energies) {
      noise += floor / (energy + floor);
      energy = 1 / std::sqrt(energy + floor);
    }
    for (size_t line = 0; line < lines; ++line) {
      for (size_t k = 0; k < rank; ++k) values[(line * rank) + k] *= energies[k];
    }
  }

  Correlations correlate() const {
    Correlations sums{};
    for (size_t lag = 0; lag < std::min(sums.size(), lines); ++lag) {
      const auto later = values.begin() + static_cast<ptrdiff_t>(lag * rank);
      sums[lag] = dot(&*later, values.data(), static_cast<size_t>(values.end() - later));
    }
    sums[0] += noise;
    return sums;
  }

  size_t rank;
  size_t lines;
  std::vector<float> values;
  double noise = 0;
};

// Least squares, taking in one lag at a time: the sweep operator of stepwise regression. Variable 0
// is the line itself, and variable i the line i before.
class Regression {
 public:
  explicit Regression(const Correlations& correlations) {
    for (size_t i = 0; i <= kMaxLag; ++i) {
      for (size_t j = 0; j <= kMaxLag; ++j) table_[i][j] = correlations[i > j ? i - j : j - i];
    }
  }

  double error() const { return table_[0][0]; }
  double weight(size_t lag) const { return table_[lag][0]; }
  double gain(size_t lag) const {
    return table_[lag][lag] > 1e-9 ? table_[lag][0] * table_[lag][0] / table_[lag][lag] : 0;
  }

  void take_in(size_t lag) {
    const Correlations pivot = table_[lag];
    for (size_t i = 0; i <= kMaxLag; ++i) {
      const double share = (i == lag ? pivot[lag] - 1 : table_[i][lag]) / pivot[lag];
      for (size_t j = 0; j <= kMaxLag; ++j) table_[i][j] -= share * pivot[j];
    }
    table_[lag][lag] = 0;
  }

 private:
  std::array<Correlations, kMaxLag + 1> table_{};
};

}  // namespace

void Predictor::predict(const Factor& factor, size_t line, int16_t* out) const {
  std::array<int32_t, kMaxRank> sums;
  std::fill_n(sums.begin(), factor.rank, 1 << (Tap::kWeightBits - 1));
  for (const Tap tap : taps) {
    if (tap.lag > line) continue;
    const int16_t* earlier = factor[line - tap.lag];
    for (size_t k = 0; k < factor.rank; ++k) sums[k] += tap.weight * earlier[k];
  }
  for (size_t k = 0; k < factor.rank; ++k)
    out[k] = static_cast<int16_t>(sums[k] >> Tap::kWeightBits);
}

void Predictor::subtract(const Matrix& matrix, size_t line, size_t rank, float* out) const {
  std::copy_n(matrix[line], rank, out);
  for (const Tap tap : taps) {
    if (tap.lag > line) continue;
    const float* earlier = matrix[line - tap.lag];
    for (size_t k = 0; k < rank; ++k) out[k] -= tap.real_weight() * earlier[k];
  }
}

Predictor choose_predictor(const Matrix& matrix, std::span<const float> scales,
                           bool prefers_speed) {
  const Sample sample(matrix, scales, prefers_speed ? 1 << 13 : 1 << 16);
  Regression regression(sample.correlate());
  // A tap must save more than its own bits, and more than chance would in a sample of this size.
  const double least_gain = std::max(30 / static_cast<double>(sample.values.size()), 0.004);
  std::array<size_t, kMaxLag> lags;
  std::iota(lags.begin(), lags.end(), 1);

  Predictor predictor;
  while (predictor.taps.size() < kMaxTaps) {
    const size_t lag = std::ranges::max(lags, {}, [&](size_t i) { return regression.gain(i); });
    if (regression.gain(lag) <= least_gain * regression.error()) break;
    regression.take_in(lag);
    predictor.taps.push_back({lag, 0});
  }
  for (Tap& tap : predictor.taps) {
    const double weight = std::round(std::ldexp(regression.weight(tap.lag), Tap::kWeightBits));
    tap.weight = static_cast<int16_t>(std::clamp<double>(weight, -kWeightBias, kWeightBias - 1));
  }
  return predictor;
}

void write_predictor(RangeEncoder& out, const Predictor& predictor) {
  out.number(predictor.taps.size());
  for (const Tap tap : predictor.taps) {
    out.raw(tap.lag - 1, kLagBits);
    out.raw(static_cast<uint16_t>(tap.weight + kWeightBias), kStoredWeightBits);
  }
}

Predictor read_predictor(RangeDecoder& in) {
  Predictor predictor{std::vector<Tap>(in.number(kMaxTaps))};
  for (Tap& tap : predictor.taps) {
    tap.lag = in.raw(kLagBits) + 1;
    tap.weight = static_cast<int16_t>(static_cast<int>(in.raw(kStoredWeightBits)) - kWeightBias);
  }
  return predictor;
}

}  // namespace shoestring
