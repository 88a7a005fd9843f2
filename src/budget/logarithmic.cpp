#include "budget/logarithmic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "budget/distortion.h"
#include "budget/fixed_codec.h"
#include "budget/limit.h"
#include "budget/log_jobs.h"
#include "budget/rank_search.h"
#include "budget/snr.h"
#include "budget/step_search.h"
#include "budget/survey.h"
#include "budget/tile_job.h"

namespace shoestring {
namespace {

// In octaves. A value is off by at most three quarters of it, and a step of training by half of
// that.
constexpr double kCoarsestStep = 3;

// A byte for each row and column of a small matrix, and a little more for a large one.
uint64_t bytes_for_factors(Jobs jobs) {
  uint64_t bytes = 0;
  for (const TensorJob* job : jobs) {
    const Tiling& tiling = job->tiling;
    const uint64_t lines = job->is_vector() ? 0 : tiling.rows() + tiling.columns();
    bytes += std::clamp(lines, tiling.values() / 512, tiling.values() / 32);
  }
  return bytes;
}

void code_with_step(Jobs jobs, double step, int threads) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  for_each_tile_job(tiles, threads, [&](size_t i) { tiles[i].encode(step); });
}

void keep_only_factors(Jobs jobs) {
  for (TensorJob* job : jobs) {
    for (Bytes& tile : job->tiles) release(tile);
    job->drop_forecasts();
  }
}

}  // namespace

LogarithmicCoder::LogarithmicCoder(Jobs jobs, int threads) : originals_(jobs), threads_(threads) {
  for (const TensorJob* job : jobs)
    all_.push_back(&logarithms_.emplace_back(in_logarithms(*job, goals_.emplace_back())));
  // The batches must not depend on the budget, as the least size does not. So they are cut for a
  // byte to each value.
  batches_ = cut_into_batches(all_, values_in(all_));
  for (const Jobs batch : batches_) {
    survey_jobs(batch, Forecasts::kTaken, threads);
    add_factors(batch, bytes_for_factors(batch), {}, threads);
    code_with_step(batch, kCoarsestStep, threads);
    least_ += coarsest_.emplace_back(cost_of(batch));
    keep_only_factors(batch);
    for (TensorJob* job : batch) job->weighting.coarsest_step = kCoarsestStep;
  }
  least_ += jobs.size() * sizeof(int16_t);
}

uint64_t LogarithmicCoder::code_within(uint64_t limit, bool must_fill, const Take& take) {
  uint64_t spare = limit - least_;
  uint64_t values = values_in(all_);
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Jobs batch = batches_[i];
    const uint64_t own = values_in(batch);
    const uint64_t extra =
        fraction_of(spare, static_cast<double>(own) / static_cast<double>(values));
    values -= own;
    if (extra > coarsest_[i] / (must_fill ? 32 : 2)) {
      survey_jobs(batch, Forecasts::kTaken, threads_);
      survey_remainders(batch, threads_);
      fill_tiles(batch, std::vector<double>(batch.size(), 1), coarsest_[i] + extra, threads_);
    }
    if (cost_of(batch) <= coarsest_[i]) code_with_step(batch, kCoarsestStep, threads_);
    spare -= cost_of(batch) - coarsest_[i];
    hand_over(batch, take);
  }
  return limit - spare;
}

void LogarithmicCoder::code_above_snr(double snr, const Take& take) {
  constexpr double kFinestStep = 0x1p-14;
  for (size_t i = 0; i < all_.size(); ++i) {
    const Jobs alone = Jobs(all_).subspan(i, 1);
    const Jobs original = originals_.subspan(i, 1);
    const double limit = error_allowed(*original[0], snr, threads_);
    // The original is decoded from the logarithms' bytes, as a receiver will.
    TensorJob trial = original[0]->uncoded();
    trial.entry.codec = alone[0]->entry.codec;
    trial.update.reference.domain = alone[0]->entry.domain;
    trial.low_rank.product = alone[0]->low_rank.product;
    double step = kCoarsestStep;
    while (step >= kFinestStep) {
      code_with_step(alone, step, threads_);
      std::swap(trial.tiles, alone[0]->tiles);
      const double error = squared_error(std::array{&trial}, threads_);
      std::swap(trial.tiles, alone[0]->tiles);
      if (error <= limit) break;
      step *= limit > 0 ? std::min(std::sqrt(limit / error), 0.8) : 0;
    }
    if (step < kFinestStep) {
      code_exactly(original, threads_);
    } else if (!try_exact(original, cost_of(alone) + sizeof(int16_t), threads_)) {
      hand_over(alone, take);
      continue;
    }
    clear(alone);
    take(original);
  }
}

void LogarithmicCoder::hand_over(Jobs batch, const Take& take) {
  const Jobs originals =
      originals_.subspan(static_cast<size_t>(batch.data() - all_.data()), batch.size());
  move_code(batch, originals);
  take(originals);
}

uint64_t code_above_floors(Jobs jobs, uint64_t limit, int threads) {
  const uint64_t offsets = jobs.size() * sizeof(int16_t);
  std::deque<TensorJob> raised;
  std::vector<TensorJob*> all;
  const auto fits = [&](double height) {
    raised.clear();
    all.clear();
    for (const TensorJob* job : jobs)
      all.push_back(&raised.emplace_back(above_floor(*job, height)));
    code_with_step(all, kCoarsestStep, threads);
    return offsets + cost_of(all) <= limit;
  };
  // The highest floor is float32's largest value, and leaves nothing to code.
  double height = 256;
  for (int power = 8; power >= -2; --power) {
    if (const double lower = height - std::ldexp(1.0, power); fits(lower)) height = lower;
  }
  fits(height);
  for (TensorJob* job : all) job->weighting.coarsest_step = kCoarsestStep;
  survey_jobs(all, Forecasts::kTaken, threads);
  clear(all);
  fill_tiles(all, std::vector<double>(all.size(), 1), limit - offsets, threads);
  const uint64_t cost = offsets + cost_of(all);
  move_code(all, jobs);
  return cost;
}

}  // namespace shoestring
