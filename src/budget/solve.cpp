#include "budget/solve.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace shoestring {
namespace {

struct Trial {
  double setting;
  double cost;
};

constexpr int kMaxTrials = 80;
// Predictions get this many trials before safer and slower methods take over.
constexpr int kTrustedTrials = 4;

// How far from `low` to `high` a straight line reaches `aim`, kept clear of both.
double share_of(double aim, Trial low, Trial high) {
  return std::clamp((aim - low.cost) / (high.cost - low.cost), 0.01, 0.99);
}

double widened(double slack, int trial) {
  if (trial < kTrustedTrials + 1) return slack;
  return slack * (trial < 10 ? 2 : 4);
}

}  // namespace

double invert(const Curve& curve, double aim, Interval interval) {
  // Gallop up from the low end, near which the answer usually is.
  Trial low{interval.low, curve(interval.low)};
  if (low.cost >= aim) return low.setting;
  Trial high = low;
  for (double stride = 2; high.cost < aim; stride *= 2) {
    if (high.setting == interval.high) return high.setting;
    low = high;
    high.setting = std::min(low.setting + stride, interval.high);
    high.cost = curve(high.setting);
  }
  // Then false position, halving the pull of an end that stays put (the Illinois method).
  const double tolerance = aim / 4096;
  Trial latest = high;
  for (int trial = 0; trial < 40 && std::abs(latest.cost - aim) > tolerance; ++trial) {
    const bool was_low = latest.cost < aim;
    latest.setting = std::lerp(low.setting, high.setting, share_of(aim, low, high));
    latest.cost = curve(latest.setting);
    const bool is_low = latest.cost < aim;
    (is_low ? low : high) = latest;
    Trial& other = is_low ? high : low;
    if (is_low == was_low) other.cost = std::midpoint(other.cost, aim);
  }
  return latest.setting;
}

bool solve_under_limit(Ceiling ceiling, Interval interval, const Curve& predict,
                       const Curve& measure) {
  std::optional<Trial> under;  // the ends of the interval, once they have been measured
  std::optional<Trial> over;
  std::optional<Trial> best;
  double setting = 0;
  for (int trial = 0; trial < kMaxTrials && interval.high - interval.low > 1e-9; ++trial) {
    const double aim = ceiling.limit - (widened(ceiling.slack, trial) / 2);
    if (trial < kTrustedTrials) {
      setting = invert(predict, aim, interval);
    } else if (under && over) {
      const double share = trial % 2 == 0 ? share_of(aim, *under, *over) : 0.5;
      setting = std::lerp(interval.low, interval.high, share);
    } else {
      // Every trial so far fell on one side: stride ever further towards the other.
      const double stride = std::ldexp(1.0, 2 * (trial - kTrustedTrials) - 5);
      setting =
          std::clamp(under ? setting + stride : setting - stride, interval.low, interval.high);
    }

    const Trial result{setting, measure(setting)};
    const bool fits = result.cost <= ceiling.limit;
    (fits ? under : over) = result;
    (fits ? interval.low : interval.high) = setting;
    if (fits && (!best || result.cost >= best->cost)) best = result;
    if (best && best->cost >= ceiling.limit - widened(ceiling.slack, trial)) break;
    if (best && trial >= kTrustedTrials && interval.high - interval.low < ceiling.resolution) break;
  }
  if (best && best->setting != setting) measure(best->setting);
  return best.has_value();
}

}  // namespace shoestring
