// The setting that is searched is log2(step), with which the error rises.
#include "budget/snr.h"

#include <array>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "budget/distortion.h"
#include "budget/fixed_codec.h"
#include "budget/rank_search.h"
#include "budget/small_tensors.h"
#include "budget/solve.h"
#include "budget/tile_job.h"

namespace shoestring {
namespace {

// Errors are in units of the job's peak.
bool fit_tiles(Jobs alone, double limit, int threads) {
  const TensorJob& job = *alone[0];
  const std::vector<TileJob> tiles = tile_jobs_of(alone);
  const auto forecast = [&](double setting) {
    double error = 0;
    for (const TileJob& tile_job : tiles)
      error += tile_job.forecast().error(std::exp2(setting), job.survey.peak);
    return error * job.weighting.uses;
  };
  double correction = 1;
  const auto measure = [&](double setting) {
    for_each_tile_job(tiles, threads, [&](size_t i) { tiles[i].encode(std::exp2(setting)); });
    const double error = squared_error(alone, threads);
    if (error > 0 && forecast(setting) > 0) correction = error / forecast(setting);
    return error;
  };
  // Forty octaves under the peak, the largest values are long since verbatim.
  const double top = std::log2(job.survey.peak) + 1;
  return solve_under_limit(
      {limit, limit / 200}, {top - 40, top},
      [&](double setting) { return correction * forecast(setting); }, measure);
}

bool fit_with_relative(Jobs alone, double limit, int threads) {
  for (int bits = 7; bits < 24; bits += 2) {
    try_codec(alone, CodecId::kRelative, std::ldexp(1.0, -bits), UINT64_MAX, threads);
    if (squared_error(alone, threads) <= limit) return true;
  }
  return false;
}

// Replaces the job's coding if one with factors is smaller.
void try_factors(TensorJob& job, double limit, int threads) {
  TensorJob trial = job.uncoded();
  const std::array alone = {&trial};
  if (add_factors(alone, cost_of(job), limit / job.weighting.uses, threads) &&
      fit_tiles(alone, limit, threads) && cost_of(trial) < cost_of(job)) {
    job = std::move(trial);
  }
}

void fit_job(TensorJob* job, bool are_scales, double snr, Effort effort, int threads) {
  const Jobs alone(&job, 1);
  const double limit = error_allowed(*job, snr, threads);
  bool fits = std::isfinite(limit);
  if (fits && snr > 0 && job->survey.peak > 0) {
    const bool is_relative = job->entry.is_statistic() || are_scales;
    fits =
        is_relative ? fit_with_relative(alone, limit, threads) : fit_tiles(alone, limit, threads);
    if (fits && !is_relative && effort == Effort::kBest) try_factors(*job, limit, threads);
  }
  if (fits) {
    try_exact(alone, cost_of(alone), threads);
  } else {
    try_codec(alone, CodecId::kLossless, 1, UINT64_MAX, threads);
  }
}

}  // namespace

double error_allowed(TensorJob& job, double snr, int threads) {
  // With nothing sent, the error is the difference itself, unless a negative base is raised to 0.
  const std::array alone = {&job};
  clear(alone);
  const bool nonnegative = std::exchange(job.update.reference.nonnegative, false);
  const double signal = squared_error(alone, threads);
  job.update.reference.nonnegative = nonnegative;
  // The margin covers a caller who checks in float32.
  return signal * std::pow(10, -snr / 10) * (1 - 1e-5);
}

void fit_snr(Jobs jobs, double snr, Effort effort, int threads) {
  // They count as small if they would under a cap of a bit for each value.
  const std::vector<TensorJob*> chosen = choose_scales(jobs, values_in(jobs) / 8);
  const std::unordered_set<const TensorJob*> scales(chosen.begin(), chosen.end());
  for_each_job(jobs, threads, [&](size_t i, int own) {
    fit_job(jobs[i], scales.contains(jobs[i]), snr, effort, own);
  });
}

}  // namespace shoestring
