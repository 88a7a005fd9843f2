#include "exchange/logarithmic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codecs/auto/auto.h"
#include "exchange/cap.h"
#include "exchange/distortion.h"
#include "exchange/log_drafts.h"
#include "exchange/rank_search.h"
#include "exchange/snr.h"
#include "exchange/step_search.h"
#include "exchange/survey.h"

namespace shoestring {
namespace {

// In octaves. A value is off by at most three quarters of it, and a step of training by half of
// that.
constexpr double kCoarsestStep = 3;

// A byte for each row and column of a small matrix, and a little more for a large one.
uint64_t bytes_for_factors(Drafts drafts) {
  uint64_t bytes = 0;
  for (const Draft* draft : drafts) {
    const Tiling& tiling = draft->tiling;
    const uint64_t lines = draft->is_vector() ? 0 : tiling.rows() + tiling.columns();
    bytes += std::clamp(lines, tiling.values() / 512, tiling.values() / 32);
  }
  return bytes;
}

void code_with_step(Drafts drafts, double step, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  for_each_part(parts, threads, [&](size_t i) {
    parts[i].bytes() = auto_codec().encode(parts[i].draft->update, parts[i].tile(), step);
  });
}

void keep_only_factors(Drafts drafts) {
  for (Draft* draft : drafts) {
    for (Bytes& tile : draft->tiles) release(tile);
    draft->forecasts = std::vector<Forecast>();
    draft->remainders = std::vector<Forecast>();
  }
}

}  // namespace

LogarithmicCoder::LogarithmicCoder(Drafts drafts, int threads)
    : originals_(drafts), threads_(threads) {
  for (const Draft* draft : drafts)
    all_.push_back(&logarithms_.emplace_back(in_logarithms(*draft, goals_.emplace_back())));
  // The batches must not depend on the budget, as the least size does not. So they are cut for a
  // byte to each value.
  batches_ = cut_into_batches(all_, values_in(all_));
  for (const Drafts batch : batches_) {
    survey(batch, Purpose::kBudget, threads);
    add_factors(batch, bytes_for_factors(batch), {}, threads);
    code_with_step(batch, kCoarsestStep, threads);
    least_ += coarsest_.emplace_back(cost_of(batch));
    keep_only_factors(batch);
    for (Draft* draft : batch) draft->coarsest_step = kCoarsestStep;
  }
  least_ += drafts.size() * sizeof(int16_t);
}

uint64_t LogarithmicCoder::code_within(uint64_t limit, bool must_fill, const Take& take) {
  uint64_t spare = limit - least_;
  uint64_t values = values_in(all_);
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Drafts batch = batches_[i];
    const uint64_t own = values_in(batch);
    const uint64_t extra =
        fraction_of(spare, static_cast<double>(own) / static_cast<double>(values));
    values -= own;
    if (extra > coarsest_[i] / (must_fill ? 32 : 2)) {
      survey(batch, Purpose::kBudget, threads_);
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
    const Drafts alone = Drafts(all_).subspan(i, 1);
    const Drafts original = originals_.subspan(i, 1);
    const double limit = error_allowed(*original[0], snr, threads_);
    // The original is decoded from the logarithms' bytes, as a receiver will.
    Draft trial = original[0]->uncoded();
    trial.entry.codec = alone[0]->entry.codec;
    trial.update.reference.domain = alone[0]->entry.domain;
    trial.update.reference.product = alone[0]->update.reference.product;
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

void LogarithmicCoder::hand_over(Drafts batch, const Take& take) {
  const Drafts originals =
      originals_.subspan(static_cast<size_t>(batch.data() - all_.data()), batch.size());
  move_code(batch, originals);
  take(originals);
}

uint64_t code_above_floors(Drafts drafts, uint64_t limit, int threads) {
  const uint64_t offsets = drafts.size() * sizeof(int16_t);
  std::deque<Draft> raised;
  std::vector<Draft*> all;
  const auto fits = [&](double height) {
    raised.clear();
    all.clear();
    for (const Draft* draft : drafts)
      all.push_back(&raised.emplace_back(above_floor(*draft, height)));
    code_with_step(all, kCoarsestStep, threads);
    return offsets + cost_of(all) <= limit;
  };
  // The highest floor is float32's largest value, and leaves nothing to code.
  double height = 256;
  for (int power = 8; power >= -2; --power) {
    if (const double lower = height - std::ldexp(1.0, power); fits(lower)) height = lower;
  }
  fits(height);
  for (Draft* draft : all) draft->coarsest_step = kCoarsestStep;
  survey(all, Purpose::kBudget, threads);
  clear(all);
  fill_tiles(all, std::vector<double>(all.size(), 1), limit - offsets, threads);
  const uint64_t cost = offsets + cost_of(all);
  move_code(all, drafts);
  return cost;
}

}  // namespace shoestring
