// The setting that is searched is log2(step), with which the error rises.
#include "exchange/snr.h"

#include <array>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "codecs/auto/auto.h"
#include "exchange/approach.h"
#include "exchange/distortion.h"
#include "exchange/rank_search.h"
#include "exchange/small.h"

namespace shoestring {
namespace {

// Errors are in units of the draft's peak.
bool fit_tiles(Drafts alone, double limit, int threads) {
  const Draft& draft = *alone[0];
  const std::vector<Part> parts = parts_of(alone);
  const auto forecast = [&](double setting) {
    double error = 0;
    for (const Part& part : parts) error += part.forecast().error(std::exp2(setting), draft.peak);
    return error * draft.uses;
  };
  double correction = 1;
  const auto measure = [&](double setting) {
    for_each_part(parts, threads, [&](size_t i) {
      parts[i].bytes() = auto_codec().encode(draft.update, parts[i].tile(), std::exp2(setting));
    });
    const double error = squared_error(alone, threads);
    if (error > 0 && forecast(setting) > 0) correction = error / forecast(setting);
    return error;
  };
  // Forty octaves under the peak, the largest values are long since verbatim.
  const double top = std::log2(draft.peak) + 1;
  return approach(
      {limit, limit / 200}, {top - 40, top},
      [&](double setting) { return correction * forecast(setting); }, measure);
}

bool fit_with_relative(Drafts alone, double limit, int threads) {
  for (int bits = 7; bits < 24; bits += 2) {
    try_codec(alone, CodecId::kRelative, std::ldexp(1.0, -bits), UINT64_MAX, threads);
    if (squared_error(alone, threads) <= limit) return true;
  }
  return false;
}

// Replaces the draft's coding if one with factors is smaller.
void try_factors(Draft& draft, double limit, int threads) {
  Draft rival = draft.uncoded();
  const std::array alone = {&rival};
  if (add_factors(alone, cost_of(draft), limit / draft.uses, threads) &&
      fit_tiles(alone, limit, threads) && cost_of(rival) < cost_of(draft)) {
    draft = std::move(rival);
  }
}

void fit_draft(Draft* draft, bool are_scales, double snr, Effort effort, int threads) {
  const Drafts alone(&draft, 1);
  const double limit = error_allowed(*draft, snr, threads);
  bool fits = std::isfinite(limit);
  if (fits && snr > 0 && draft->peak > 0) {
    const bool is_relative = draft->entry.is_statistic() || are_scales;
    fits =
        is_relative ? fit_with_relative(alone, limit, threads) : fit_tiles(alone, limit, threads);
    if (fits && !is_relative && effort == Effort::kBest) try_factors(*draft, limit, threads);
  }
  if (fits) {
    try_exact(alone, cost_of(alone), threads);
  } else {
    try_codec(alone, CodecId::kLossless, 1, UINT64_MAX, threads);
  }
}

}  // namespace

double error_allowed(Draft& draft, double snr, int threads) {
  // With nothing sent, the error is the difference itself, unless a negative base is raised to 0.
  const std::array alone = {&draft};
  clear(alone);
  const bool nonnegative = std::exchange(draft.update.reference.nonnegative, false);
  const double signal = squared_error(alone, threads);
  draft.update.reference.nonnegative = nonnegative;
  // The margin covers a caller who checks in float32.
  return signal * std::pow(10, -snr / 10) * (1 - 1e-5);
}

void fit_snr(Drafts drafts, double snr, Effort effort, int threads) {
  // They count as small if they would under a cap of a bit for each value.
  const std::vector<Draft*> chosen = choose_scales(drafts, values_in(drafts) / 8);
  const std::unordered_set<const Draft*> scales(chosen.begin(), chosen.end());
  for_each_draft(drafts, threads, [&](size_t i, int own) {
    fit_draft(drafts[i], scales.contains(drafts[i]), snr, effort, own);
  });
}

}  // namespace shoestring
