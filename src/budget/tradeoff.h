// Forecasts of what bits buy: in a tensor's tiles, and in a component of its factors.
#pragma once

#include <cmath>
#include <map>
#include <span>
#include <vector>

#include "codecs/auto/forecast.h"
#include "codecs/lowrank/subspace.h"

namespace shoestring {

struct Outcome {
  double bits = 0;
  double error = 0;     // as a share of the energy
  double log_step = 0;  // log2 of the step that gives this
};

// Outcomes that are worked out once each on a grid, and joined by straight lines.
class Table {
 public:
  template <class Compute>
  const Outcome& at_point(int point, const Compute& compute) {
    const auto [found, is_new] = points_.try_emplace(point);
    if (is_new) found->second = compute(point);
    return found->second;
  }

  template <class Compute>
  Outcome between(double place, const Compute& compute) {
    const double floor = std::floor(place);
    const Outcome& low = at_point(static_cast<int>(floor), compute);
    const Outcome& high = at_point(static_cast<int>(floor) + 1, compute);
    const auto mix = [&](double one, double other) {
      return one + ((other - one) * (place - floor));
    };
    return {mix(low.bits, high.bits), mix(low.error, high.error), mix(low.log_step, high.log_step)};
  }

 private:
  std::map<int, Outcome> points_;
};

// Differences are counted in `unit`, and so are steps, energies and prices.
class TileTradeoff {
 public:
  // An `energy` of 0 is taken from the forecasts. `coarsest_step` alone is not in `unit`.
  TileTradeoff(std::vector<Forecast> forecasts, double unit, double energy, double coarsest_step);

  double energy() const { return energy_; }

  // The best outcome if a bit is worth `price` in squared error, for differences like these but of
  // the given energy.
  Outcome at_price(double price, double energy);

 private:
  const Outcome& at_step(int quarter_octaves);
  Outcome work_out(int quarter_octaves) const;

  std::vector<Forecast> forecasts_;
  double unit_;
  double coarsest_log_step_;
  double sampled_energy_ = 0;
  double energy_;
  Table by_step_;
  Table by_price_;
};

class ComponentTradeoff {
 public:
  explicit ComponentTradeoff(const Subspace& subspace);

  // For a component whose strength is 2^log_steps steps.
  Outcome at(double log_steps);

 private:
  // Lines that hold about the same share of a component's energy.
  struct Lines {
    double count = 0;
    double share = 0;  // each
  };

  static std::vector<Lines> group_lines(const Matrix& vectors, size_t rank);

  std::array<std::vector<Lines>, 2> axes_;
  Table table_;
};

}  // namespace shoestring
