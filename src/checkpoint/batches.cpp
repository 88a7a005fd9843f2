#include "checkpoint/batches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "budget/cap.h"
#include "budget/distortion.h"
#include "budget/limit.h"
#include "budget/solve.h"

namespace shoestring {
namespace {

double forecast_bytes(const TensorJob& job, double step) {
  double bytes = 0;
  for (const Forecast& forecast : job.survey.forecasts) bytes += forecast.bytes(step);
  return bytes;
}

// What each job would take if all were coded at once: a role's share goes by the square root of
// its size, and within a role there is one step.
std::map<const TensorJob*, double> forecast_shares(Jobs jobs, uint64_t limit) {
  std::map<Role, std::vector<TensorJob*>> roles;
  for (TensorJob* job : jobs) roles[job->entry.role].push_back(job);
  double weights = 0;
  for (const auto& [role, group] : roles) weights += std::sqrt(values_in(group));

  std::map<const TensorJob*, double> shares;
  for (const auto& [role, group] : roles) {
    const auto total = [&](double fineness) {
      double bytes = 0;
      for (const TensorJob* job : group) bytes += forecast_bytes(*job, std::exp2(-fineness));
      return bytes;
    };
    const double coarsest = -std::log2(peak_of(group)) - 1;
    const double share = static_cast<double>(limit) * std::sqrt(values_in(group)) / weights;
    const double step = std::exp2(-invert(total, share, {coarsest, coarsest + 64}));
    for (const TensorJob* job : group) {
      // A forecast goes on rising where an exact tensor would be smaller.
      shares[job] =
          std::min(forecast_bytes(*job, step), static_cast<double>(job->entry.tensor.nbytes()));
    }
  }
  return shares;
}

}  // namespace

uint64_t write_within(Heap& heap, Jobs jobs, uint64_t limit, Effort effort, int threads) {
  const std::vector<Jobs> batches = cut_into_batches(jobs, limit);
  std::vector<double> wanted(batches.size(), 1);
  if (batches.size() > 1) {
    const auto shares = forecast_shares(jobs, limit);
    for (size_t i = 0; i < batches.size(); ++i) {
      for (const TensorJob* job : batches[i]) wanted[i] += shares.at(job);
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
