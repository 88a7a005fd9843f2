#include "budget/tradeoff.h"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "codecs/lowrank/spread.h"

namespace shoestring {

TileTradeoff::TileTradeoff(std::vector<Forecast> forecasts, double unit, double energy,
                           double coarsest_step)
    : forecasts_(std::move(forecasts)),
      unit_(unit),
      coarsest_log_step_(std::log2(coarsest_step / unit)) {
  for (const Forecast& forecast : forecasts_) sampled_energy_ += forecast.error(HUGE_VAL, unit);
  sampled_energy_ = std::max(sampled_energy_, 0x1p-200);
  energy_ = energy > 0 ? energy : sampled_energy_;
}

Outcome TileTradeoff::at_price(double price, double energy) {
  // Where all levels are large, a bit is worth an eighth of the squared step. Where nearly all are
  // zero, one that is not costs many bits, and the best step is up to three times as large.
  constexpr int kFinest = 5;
  constexpr int kCoarsest = 11;
  const auto choose = [&](int half_octaves) {
    const auto cost = [&](const Outcome& outcome) {
      return (outcome.error * sampled_energy_) + (std::exp2(half_octaves / 2.0) * outcome.bits);
    };
    Outcome best = at_step(half_octaves + kCoarsest);
    for (int above = kCoarsest - 1; above >= kFinest; --above) {
      best = std::ranges::min(best, at_step(half_octaves + above), {}, cost);
    }
    return best;
  };
  const double log_ratio = std::log2(energy / energy_);
  Outcome outcome = by_price_.between(2 * (std::log2(price) - log_ratio), choose);
  if (const double coarsest = coarsest_log_step_ - (log_ratio / 2); outcome.log_step > coarsest) {
    outcome = by_step_.between(4 * coarsest, [&](int point) { return work_out(point); });
    // Factors take all that is left, and this step cannot give way if its forecast was too low.
    outcome.bits = (1.15 * outcome.bits) + 32;
  }
  outcome.log_step += log_ratio / 2;
  return outcome;
}

const Outcome& TileTradeoff::at_step(int quarter_octaves) {
  return by_step_.at_point(quarter_octaves, [&](int point) { return work_out(point); });
}

Outcome TileTradeoff::work_out(int quarter_octaves) const {
  Outcome outcome{.log_step = quarter_octaves / 4.0};
  const double step = std::max(unit_ * std::exp2(outcome.log_step), DBL_MIN);
  for (const Forecast& forecast : forecasts_) {
    outcome.bits += 8 * forecast.bytes(step);
    outcome.error += forecast.error(step, unit_) / sampled_energy_;
  }
  outcome.error = std::clamp(outcome.error, 0x1p-100, 1.0);
  return outcome;
}

ComponentTradeoff::ComponentTradeoff(const Subspace& subspace) {
  const size_t rank = divide_up(subspace.strengths.size(), 2);
  for (const Axis axis : {kRows, kColumns}) axes_[axis] = group_lines(subspace.vectors[axis], rank);
}

std::vector<ComponentTradeoff::Lines> ComponentTradeoff::group_lines(const Matrix& vectors,
                                                                     size_t rank) {
  constexpr int kOctaves = 48;
  std::vector<Lines> groups(kOctaves);
  for (size_t line = 0; line < vectors.rows(); ++line) {
    const float share = dot(vectors[line], vectors[line], rank) / static_cast<float>(rank);
    if (share == 0) continue;
    Lines& group = groups[static_cast<size_t>(std::clamp(-std::ilogb(share), 0, kOctaves - 1))];
    group.count += 1;
    group.share += share;
  }
  std::erase_if(groups, [](const Lines& group) { return group.count == 0; });
  for (Lines& group : groups) group.share /= group.count;
  return groups;
}

Outcome ComponentTradeoff::at(double log_steps) {
  return table_.between(4 * log_steps, [&](int quarter_octaves) {
    const double energy = std::exp2(quarter_octaves / 2.0);
    Outcome outcome;
    for (const std::vector<Lines>& axis : axes_) {
      double lost = 0;
      for (const Lines& lines : axis) {
        outcome.bits += lines.count * bits_at(energy * lines.share);
        lost += lines.count * noise_at(energy * lines.share) / energy;
      }
      outcome.error += (1 - outcome.error) * std::min(lost, 1.0);
    }
    return outcome;
  });
}

}  // namespace shoestring
