#include "collective/outer_rule.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace shoestring {
namespace {

// Between the last row and kDenseBits, more bits train no better. Noise then gets through before it
// has cancelled, and any gain makes the training oscillate, as too much momentum does.
constexpr std::array<OuterRule, 6> kRules = {{{0.001, 6, 12, 0.4, 1.0 / 250},
                                              {0.0025, 6, 8, 0.4, 1.0 / 170},
                                              {0.005, 6, 7, 0.44, 1.0 / 150},
                                              {0.016, 4, 3.3, 0.5, 1.0 / 100},
                                              {0.032, 4, 2.4, 0.45, 1.0 / 70},
                                              {0.06, 3, 2.2, 0.5, 1.0 / 35}}};

// The residual has no more bits than this.
constexpr double kMostBits = 8;

// Between its rows, the rule runs in a straight line in the inverse of the bits.
OuterRule sparse_rule_for(double bits) {
  const auto* above = std::ranges::upper_bound(kRules, bits, {}, &OuterRule::bits);
  if (above == kRules.begin()) {
    OuterRule sparsest = kRules.front();
    sparsest.bits = bits;
    return sparsest;
  }
  if (above == kRules.end()) return kRules.back();
  const OuterRule& below = *(above - 1);
  const double share = ((1 / below.bits) - (1 / bits)) / ((1 / below.bits) - (1 / above->bits));
  const auto between = [&](double OuterRule::* field) {
    return below.*field + (share * (above->*field - below.*field));
  };
  return {bits, std::round(between(&OuterRule::period)), between(&OuterRule::gain),
          between(&OuterRule::lead), between(&OuterRule::decay)};
}

}  // namespace

OuterRule outer_rule_for(double bits, size_t shares) {
  if (bits >= kDenseBits) return {kMostBits, 1, 1, 1, 0};
  OuterRule rule = sparse_rule_for(bits);
  // A value that an owner sends on has been picked twice, from the sum of more ranks.
  if (shares > 1) rule.gain *= std::sqrt(std::sqrt(static_cast<double>(shares) / 2));
  return rule;
}

OuterRule stretched(OuterRule rule, double period) {
  // A packet carries about half as much of the residual's energy as it has bits for each value.
  // With the gain, it must not move the shared weights past the residual, or the ranks oscillate.
  constexpr double kMostGainedBits = 1.8;
  rule.period = period;
  rule.gain = std::clamp(kMostGainedBits / (rule.bits * period), 1.0, rule.gain);
  return rule;
}

MoveRule move_rule_for(double bits, double period) {
  // A packet carries about bits / 2 of the residual's energy. The gain brings what it does to the
  // shared weights up to a third, or less if that would outrun an optimizer's own momentum.
  constexpr double kShortPeriod = 15;
  const double room = 0.7 / bits;
  const double gain = std::clamp(room * std::min(period / kShortPeriod, 1.0), 1.0, 8.0);
  // Only a gain makes up for what decays.
  return {gain, 1 - (0.15 * std::min(gain - 1, 1.0))};
}

}  // namespace shoestring
