#include "codecs/lowrank/spread.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codecs/lowrank/bell.h"

namespace shoestring {
namespace {

// Calls `visit(line, squares)` with the squares of what is left to code, in steps.
template <class Visit>
void for_each_line(const Matrix& matrix, std::span<const float> scales, const Predictor& predictor,
                   const Visit& visit) {
  std::array<float, kMaxRank> squares;
  for (size_t line = 0; line < matrix.rows(); ++line) {
    predictor.subtract(matrix, line, scales.size(), squares.data());
    for (size_t k = 0; k < scales.size(); ++k) {
      squares[k] = (squares[k] * scales[k]) * (squares[k] * scales[k]);
    }
    visit(line, squares.data());
  }
}

// Sorts lines by their energy, given each component's mean variance.
Classes classes_of(std::span<const float> energies, std::span<const float> variances) {
  const float scale = 0x1p31F / std::max(std::ranges::max(energies), 0x1p-60F);
  std::vector<uint32_t> sums;
  double total = 0;
  for (const float energy : energies) {
    total += sums.emplace_back(static_cast<uint32_t>(std::max(energy * scale, 1.0F)));
  }
  const double mean = total / static_cast<double>(sums.size());

  // A few components speak for all.
  const size_t stride = divide_up(variances.size(), 4);
  return choose_classes(sums, [&](double sum) {
    double bits = 0;
    for (size_t k = 0; k < variances.size(); k += stride) {
      const size_t count = std::min(stride, variances.size() - k);
      bits += static_cast<double>(count) * bits_at(variances[k + (count / 2)] * sum / mean);
    }
    return bits;
  });
}

}  // namespace

Spread measure_spread(const Matrix& matrix, std::span<const float> scales,
                      const Predictor& predictor) {
  const size_t rank = scales.size();
  const auto lines = static_cast<float>(matrix.rows());
  std::vector<float> variances(rank);
  for_each_line(matrix, scales, predictor, [&](size_t /*line*/, const float* squares) {
    for (size_t k = 0; k < rank; ++k) variances[k] += squares[k];
  });
  std::vector<float> evening(rank);
  for (size_t k = 0; k < rank; ++k) {
    variances[k] /= lines;
    evening[k] = 1 / (variances[k] + 0.1F);
  }
  std::vector<float> energies(matrix.rows());
  for_each_line(matrix, scales, predictor, [&](size_t line, const float* squares) {
    energies[line] = dot(squares, evening.data(), rank);
  });

  Spread spread{classes_of(energies, variances), {}};
  double mean = 0;
  std::array<double, kMaxClasses> relative{};
  for (size_t i = 0; i < spread.lines.scores.size(); ++i) {
    relative[i] = std::exp2(spread.lines.scores[i] / 2.0);
  }
  for (const uint8_t line_class : spread.lines.of_line) mean += relative[line_class] / lines;
  for (const float variance : variances) {
    const double score = kUnitWidth + (2 * std::log2(variance / mean));
    spread.components.push_back(static_cast<int>(
        std::round(std::clamp<double>(score, -kMaxComponentScore, kMaxComponentScore))));
  }
  return spread;
}

double bits_at(double variance) {
  const double kept = variance / (variance + 0.06);
  return std::log2(1 + (17 * variance * kept * kept)) / 2;
}

double noise_at(double variance) {
  const double squared = (variance / 0.11) * (variance / 0.11);
  return variance / std::sqrt(std::sqrt(1 + (squared * squared)));
}

}  // namespace shoestring
