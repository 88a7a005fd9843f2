// The setting that is searched is log2(step), with which the error rises.
#include "exchange/snr.h"

#include <cfloat>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "codecs/arithmetic.h"
#include "codecs/auto/auto.h"
#include "codecs/decode.h"
#include "exchange/approach.h"

namespace shoestring {
namespace {

// Squares are taken in units of the draft's peak, where they can neither overflow nor all vanish.
template <class Real>
double squared_error(const Part& part) {
  const Draft& draft = *part.draft;
  const DType dtype = draft.update.reference.dtype;
  const DecodedTile decoded(draft.entry.codec, part.bytes(), draft.update.reference, part.tile());
  const double scale = 1 / std::max(draft.peak, DBL_MIN);
  UpdateReader reader(draft.update);
  Block goal_scratch;
  Block got_scratch;
  double sum = 0;
  part.tile().for_each_run([&](const Run& run) {
    reader.read(run);
    const Real* goal = as_real<Real>(dtype, reader.goal, run.count, goal_scratch);
    const Real* got = as_real<Real>(dtype, decoded[run], run.count, got_scratch);
    sum += std::transform_reduce(goal, goal + run.count, got, 0.0, std::plus(),
                                 [scale](double wanted, double found) {
                                   const double error = (wanted - found) * scale;
                                   return error * error;
                                 });
  });
  return sum;
}

double squared_error(std::span<const Part> parts, int threads) {
  std::vector<double> sums(parts.size());
  for_each_part(parts, threads, [&](size_t i) {
    sums[i] = with_real(parts[i].draft->update.reference.dtype,
                        [&]<class Real>(Real) { return squared_error<Real>(parts[i]); });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

bool fit_with_auto(Draft& draft, std::span<const Part> parts, double limit, int threads) {
  const auto forecast = [&](double setting) {
    double error = 0;
    for (const Part& part : parts) error += part.forecast().error(std::exp2(setting), draft.peak);
    return error;
  };
  double correction = 1;
  const auto measure = [&](double setting) {
    for_each_part(parts, threads, [&](size_t i) {
      parts[i].bytes() = auto_codec().encode(draft.update, parts[i].tile(), std::exp2(setting));
    });
    const double error = squared_error(parts, threads);
    if (error > 0 && forecast(setting) > 0) correction = error / forecast(setting);
    return error;
  };
  // Forty octaves under the peak, the largest values are long since verbatim.
  const double top = std::log2(draft.peak) + 1;
  return approach(
      {limit, limit / 200}, {top - 40, top},
      [&](double setting) { return correction * forecast(setting); }, measure);
}

bool fit_with_relative(Drafts draft, std::span<const Part> parts, double limit, int threads) {
  for (int bits = 7; bits < 24; bits += 2) {
    try_codec(draft, CodecId::kRelative, std::ldexp(1.0, -bits), UINT64_MAX, threads);
    if (squared_error(parts, threads) <= limit) return true;
  }
  return false;
}

void fit_draft(Draft* draft, double snr, int threads) {
  const Drafts alone(&draft, 1);
  const std::vector<Part> parts = parts_of(alone);
  // With nothing sent, the error is the difference itself, unless a negative base is raised to 0.
  clear(alone);
  const bool nonnegative = std::exchange(draft->update.reference.nonnegative, false);
  const double signal = squared_error(parts, threads);
  draft->update.reference.nonnegative = nonnegative;

  // The margin covers a caller who checks in float32.
  const double limit = signal * std::pow(10, -snr / 10) * (1 - 1e-5);
  bool fits = std::isfinite(signal);
  if (fits && snr > 0 && draft->peak > 0) {
    fits = draft->entry.is_statistic() ? fit_with_relative(alone, parts, limit, threads)
                                       : fit_with_auto(*draft, parts, limit, threads);
  }
  if (fits) {
    try_exact(alone, cost_of(alone), threads);
  } else {
    try_codec(alone, CodecId::kLossless, 1, UINT64_MAX, threads);
  }
}

}  // namespace

void fit_snr(Drafts drafts, double snr, int threads) {
  // Threads share the tiles of a large tensor, and take small tensors whole.
  std::vector<Draft*> small;
  for (Draft* draft : drafts) {
    if (draft->tiling.size() >= static_cast<size_t>(threads)) {
      fit_draft(draft, snr, threads);
    } else {
      small.push_back(draft);
    }
  }
  parallel_for(small.size(), threads_for(values_in(small), threads),
               [&](size_t i) { fit_draft(small[i], snr, 1); });
}

}  // namespace shoestring
