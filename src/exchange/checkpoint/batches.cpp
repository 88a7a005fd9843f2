#include "exchange/checkpoint/batches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "exchange/approach.h"
#include "exchange/cap.h"
#include "exchange/distortion.h"

namespace shoestring {
namespace {

double forecast_bytes(const Draft& draft, double step) {
  double bytes = 0;
  for (const Forecast& forecast : draft.forecasts) bytes += forecast.bytes(step);
  return bytes;
}

// What each draft would take if all were coded at once: a role's share goes by the square root of
// its size, and within a role there is one step.
std::map<const Draft*, double> forecast_shares(Drafts drafts, uint64_t limit) {
  std::map<Role, std::vector<Draft*>> roles;
  for (Draft* draft : drafts) roles[draft->entry.role].push_back(draft);
  double weights = 0;
  for (const auto& [role, group] : roles) weights += std::sqrt(values_in(group));

  std::map<const Draft*, double> shares;
  for (const auto& [role, group] : roles) {
    const auto total = [&](double fineness) {
      double bytes = 0;
      for (const Draft* draft : group) bytes += forecast_bytes(*draft, std::exp2(-fineness));
      return bytes;
    };
    const double coarsest = -std::log2(peak_of(group)) - 1;
    const double share = static_cast<double>(limit) * std::sqrt(values_in(group)) / weights;
    const double step = std::exp2(-invert(total, share, {coarsest, coarsest + 64}));
    for (const Draft* draft : group) {
      // A forecast goes on rising where an exact tensor would be smaller.
      shares[draft] =
          std::min(forecast_bytes(*draft, step), static_cast<double>(draft->entry.tensor.nbytes()));
    }
  }
  return shares;
}

}  // namespace

uint64_t write_within(Heap& heap, Drafts drafts, uint64_t limit, Effort effort, int threads) {
  const std::vector<Drafts> batches = cut_into_batches(drafts, limit);
  std::vector<double> wanted(batches.size(), 1);
  if (batches.size() > 1) {
    const auto shares = forecast_shares(drafts, limit);
    for (size_t i = 0; i < batches.size(); ++i) {
      for (const Draft* draft : batches[i]) wanted[i] += shares.at(draft);
    }
  }
  // What a batch leaves goes to those after it.
  uint64_t left = limit;
  for (size_t i = 0; i < batches.size(); ++i) {
    double open = 0;
    for (const double each : std::span(wanted).subspan(i)) open += each;
    fit_cap(batches[i], fraction_of(left, wanted[i] / open), effort, threads);
    left -= cost_of(batches[i]);
    heap.write_coded(batches[i]);
  }
  return limit - left;
}

}  // namespace shoestring
