#include "checkpoint/budget.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "budget/fixed_codec.h"
#include "budget/limit.h"
#include "budget/logarithmic.h"
#include "budget/magnitudes.h"
#include "budget/snr.h"
#include "budget/survey.h"
#include "checkpoint/batches.h"
#include "encode/twins.h"
#include "policy/optimizer_state.h"

namespace shoestring {
namespace {

// In the order in which they are written, so that the weights get what the others leave.
enum Kind : uint8_t { kSecondMoments, kScales, kFirstMoments, kWeights };
using Groups = std::array<std::vector<TensorJob*>, 4>;

Kind kind_of(const TensorJob& job) {
  const Magnitude magnitude = classify_magnitude(job);
  if (magnitude != Magnitude::kNone)
    return magnitude == Magnitude::kScale ? kScales : kSecondMoments;
  return is_moment(classify_state(job.entry.tensor.name)) ? kFirstMoments : kWeights;
}

Groups group_by_kind(Jobs jobs) {
  Groups groups;
  for (TensorJob* job : jobs) groups[kind_of(*job)].push_back(job);
  return groups;
}

// Training makes its moments anew, but keeps any error in the weights. So a moment's value gets an
// eighth of a weight's bits. A weight with no base has much more to say, and counts eight times.
// A scale's error is that of many weights, so it counts as eight of them.
double claim_of(const Groups& groups, Kind kind) {
  double claim = 0;
  for (const TensorJob* job : groups[kind]) {
    const double of_a_weight = job->entry.slot ? 8 : 64;
    const double weight = kind == kWeights ? of_a_weight : kind == kScales ? 8 * of_a_weight : 1;
    claim += weight * static_cast<double>(job->tiling.values());
  }
  return claim;
}

uint64_t share_of(const Groups& groups, Kind kind, uint64_t limit) {
  double claims = 0;
  for (const Kind each : {kSecondMoments, kScales, kFirstMoments, kWeights})
    claims += claim_of(groups, each);
  return groups[kind].empty() ? 0 : fraction_of(limit, claim_of(groups, kind) / claims);
}

// Has each job count from zero if its base is further off than that, as it is after a few dozen
// steps. They are then to be coded without factors: a product spreads error over all values, where
// levels alone leave small values at zero, and a step must not gain noise where it was small.
void drop_stale_bases(Jobs first_moments, int threads) {
  std::vector<TensorJob*> stale;
  for (TensorJob* job : first_moments) {
    Reference& reference = job->update.reference;
    if (!reference.base.present() || is_predicted_by(reference.dtype, job->update.values,
                                                     reference.base, job->tiling.values())) {
      continue;
    }
    job->entry.domain.ignores_base = true;
    reference.base = {};
    stale.push_back(job);
  }
  survey_jobs(stale, Forecasts::kTaken, threads);
}

// Returns what they cost, or nothing if that is over the limit.
std::optional<uint64_t> write_exactly_within(Heap& heap, Jobs jobs, uint64_t limit, int threads) {
  if (!may_fit_exactly(jobs, limit) || measure_exactly(jobs, limit, threads) > limit)
    return std::nullopt;
  heap.start_wave();
  heap.write_exactly(jobs);
  return cost_of(jobs);
}

}  // namespace

std::optional<uint64_t> write_under_cap(Heap& heap, Jobs jobs, uint64_t limit, Effort effort,
                                        int threads) {
  if (write_exactly_within(heap, jobs, limit, threads)) return std::nullopt;
  Groups groups = group_by_kind(jobs);
  std::array<LogarithmicCoder, 2> coders = {LogarithmicCoder(groups[kSecondMoments], threads),
                                            LogarithmicCoder(groups[kScales], threads)};
  const auto least_of = [&](Kind kind) { return kind < coders.size() ? coders[kind].least() : 0; };
  const uint64_t least = least_of(kSecondMoments) + least_of(kScales);
  if (least > limit) return least;
  for (TensorJob* job : groups[kSecondMoments]) job->drop_forecasts();
  drop_stale_bases(groups[kFirstMoments], threads);

  // A kind that is exact within its share leaves the rest of that to the others.
  uint64_t spare = limit - least;
  for (const Kind kind : {kWeights, kFirstMoments, kScales, kSecondMoments}) {
    if (groups[kind].empty()) continue;
    const auto cost = write_exactly_within(heap, groups[kind],
                                           least_of(kind) + share_of(groups, kind, spare), threads);
    if (!cost) continue;
    spare = spare + least_of(kind) - *cost;
    groups[kind].clear();
  }

  for (const Kind kind : {kSecondMoments, kScales, kFirstMoments, kWeights}) {
    if (groups[kind].empty()) continue;
    heap.start_wave();
    const uint64_t share = share_of(groups, kind, spare);
    if (kind < coders.size()) {
      const auto write = [&](Jobs coded) { heap.write_coded(coded); };
      spare -= coders[kind].code_within(least_of(kind) + share, /*must_fill=*/false, write) -
               least_of(kind);
    } else {
      spare -= write_within(heap, groups[kind], share, kind == kWeights ? effort : Effort::kFast,
                            threads);
    }
    groups[kind].clear();
  }
  return std::nullopt;
}

void write_above_snr(Heap& heap, Jobs jobs, double snr, Effort effort, int threads) {
  const Groups groups = group_by_kind(jobs);
  for (const Kind kind : {kSecondMoments, kScales}) {
    heap.start_wave();
    LogarithmicCoder(groups[kind], threads).code_above_snr(snr, [&](Jobs coded) {
      heap.write_coded(coded);
    });
  }
  for (const Kind kind : {kFirstMoments, kWeights}) {
    heap.start_wave();
    for (const Jobs batch : cut_into_batches(groups[kind], 2 * values_in(groups[kind]))) {
      fit_snr(batch, snr, kind == kWeights ? effort : Effort::kFast, threads);
      heap.write_coded(batch);
    }
  }
}

}  // namespace shoestring
