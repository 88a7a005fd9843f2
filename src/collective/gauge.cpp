#include "collective/gauge.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

constexpr uint64_t kRecentRounds = 32;
constexpr double kStarvedShare = 0.02;  // of its updates' energy, that a starved tensor is under

void add(Energies& sum, const Energies& more, double keep = 1) {
  sum = {(keep * sum.update) + more.update, (keep * sum.offered) + more.offered,
         (keep * sum.unsent) + more.unsent};
}

double sent_in(const Energies& energies) { return energies.offered - energies.unsent; }

}  // namespace

double energy_of(std::span<const float> values) {
  double energy = 0;
  for (size_t first = 0; first < values.size(); first += kBlock) {
    const double length = distance(&values[first], static_cast<const float*>(zeros()),
                                   std::min(kBlock, values.size() - first));
    energy += length * length;
  }
  return energy;
}

Gauge::Gauge(std::span<const size_t> tensors) {
  for (const size_t tensor : tensors) rows_.push_back({tensor});
}

void Gauge::note(size_t row, const Energies& energies) {
  Row& own = rows_[row];
  ++own.rounds;
  own.last = energies;
  add(own.recent, energies, 1 - (1.0 / kRecentRounds));
}

Progress Gauge::read() const {
  Energies last;
  Energies recent;
  std::map<size_t, Energies> by_tensor;
  for (const Row& row : rows_) {
    add(last, row.last);
    add(recent, row.recent);
    if (row.rounds >= kRecentRounds) add(by_tensor[row.tensor], row.recent);
  }
  Progress progress;
  if (last.offered > 0) progress.error = std::sqrt(last.unsent / last.offered);
  if (recent.update > 0) progress.residual = std::sqrt(recent.unsent / recent.update);
  // Little's law: what waits, over the rate at which it leaves.
  if (recent.unsent > 0) progress.lag = recent.unsent / std::max(sent_in(recent), 0.0);
  for (const auto& [tensor, own] : by_tensor) {
    if (own.update > 0 && sent_in(own) < kStarvedShare * own.update)
      progress.starved.push_back(tensor);
  }
  return progress;
}

}  // namespace shoestring
