#include "codecs/lowrank/factor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "codecs/lowrank/bell.h"
#include "codecs/lowrank/levels.h"
#include "codecs/lowrank/predictor.h"
#include "codecs/lowrank/spread.h"

namespace shoestring {
namespace {

// Steps are tiny floating-point numbers, eight to an octave.
constexpr int kMaxStepCode = (8 * 15) - 1;
constexpr int kStepCodeBits = 7;

int16_t step_of(int code) { return static_cast<int16_t>(((8 + (code % 8)) << (code / 8)) >> 3); }

int code_of(double step) {
  step = std::clamp<double>(std::round(step), 1, step_of(kMaxStepCode));
  const int octave = std::ilogb(step);
  return (8 * (octave - 1)) + static_cast<int>(std::lround(std::ldexp(step, 3 - octave)));
}

std::vector<int16_t> write_steps(RangeEncoder& out, std::span<const double> wanted) {
  std::vector<int16_t> steps;
  NumberModel changes;
  int last = code_of(wanted[0]);
  out.raw(static_cast<uint64_t>(last), kStepCodeBits);
  for (const double step : wanted) {
    const int code = code_of(step);
    if (!steps.empty()) out.signed_number(changes, code - std::exchange(last, code));
    steps.push_back(step_of(code));
  }
  return steps;
}

std::vector<int16_t> read_steps(RangeDecoder& in, size_t rank) {
  std::vector<int16_t> steps(rank);
  NumberModel changes;
  auto code = static_cast<int>(in.raw(kStepCodeBits));
  for (int16_t& step : steps) {
    if (&step != steps.data()) code += in.signed_number(changes, kMaxStepCode);
    if (code < 0 || code > kMaxStepCode) throw_malformed("a factor's step is out of range");
    step = step_of(code);
  }
  return steps;
}

// Returns the levels, and fills in the values that they decode to.
Factor quantize_lines(const Matrix& matrix, std::span<const float> scales,
                      std::span<const int16_t> steps, const Predictor& predictor,
                      const Spread& spread, Factor& values) {
  const size_t rank = values.rank;
  std::vector<float> roundings;
  for (size_t line_class = 0; line_class < spread.lines.scores.size(); ++line_class) {
    for (size_t k = 0; k < rank; ++k) {
      roundings.push_back(static_cast<float>(rounding_at(spread.width(line_class, k))));
    }
  }
  std::array<float, kMaxRank> inverses;
  for (size_t k = 0; k < rank; ++k) inverses[k] = 1 / static_cast<float>(steps[k]);

  Factor levels(values.lines, rank);
  std::array<int16_t, kMaxRank> predicted{};
  for (size_t line = 0; line < values.lines; ++line) {
    if (!predictor.taps.empty()) predictor.predict(values, line, predicted.data());
    const float* wanted = matrix[line];
    const float* rounding = &roundings[spread.lines.of_line[line] * rank];
    int16_t* level = levels[line];
    for (size_t k = 0; k < rank; ++k) {
      const float miss = (wanted[k] * scales[k]) - (static_cast<float>(predicted[k]) * inverses[k]);
      level[k] =
          static_cast<int16_t>(static_cast<int32_t>(miss + std::copysign(rounding[k], miss)));
    }
    int16_t* value = values[line];
    for (size_t k = 0; k < rank; ++k) {
      value[k] = static_cast<int16_t>(predicted[k] + (level[k] * steps[k]));
    }
  }
  return levels;
}

}  // namespace

double step_under(double wanted) {
  int code = code_of(wanted);
  while (code > 0 && step_of(code) > wanted) --code;
  return step_of(code);
}

Factor write_factor(RangeEncoder& out, const Matrix& matrix, std::span<const double> weights,
                    std::span<const double> steps, bool prefers_speed) {
  const std::vector<int16_t> whole_steps = write_steps(out, steps);
  std::vector<float> scales(steps.size());
  for (size_t k = 0; k < scales.size(); ++k)
    scales[k] = static_cast<float>(weights[k] / whole_steps[k]);

  const Predictor predictor = choose_predictor(matrix, scales, prefers_speed);
  write_predictor(out, predictor);
  Spread spread = measure_spread(matrix, scales, predictor);
  Factor values(matrix.rows(), scales.size());
  const Factor levels = quantize_lines(matrix, scales, whole_steps, predictor, spread, values);
  fit_bells(spread, levels, prefers_speed);
  write_levels(out, spread, levels, prefers_speed);
  return values;
}

Factor read_factor(RangeDecoder& in, size_t lines, size_t rank) {
  const std::vector<int16_t> steps = read_steps(in, rank);
  const Predictor predictor = read_predictor(in);
  Factor factor = read_levels(in, lines, rank);
  std::array<int16_t, kMaxRank> predicted{};
  for (size_t line = 0; line < lines; ++line) {
    if (!predictor.taps.empty()) predictor.predict(factor, line, predicted.data());
    int16_t* value = factor[line];
    for (size_t k = 0; k < rank; ++k) {
      value[k] = static_cast<int16_t>(predicted[k] + (value[k] * steps[k]));
    }
  }
  return factor;
}

}  // namespace shoestring
