#include "exchange/checkpoint/budget.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "exchange/cap.h"
#include "exchange/checkpoint/batches.h"
#include "exchange/checkpoint/moments.h"
#include "exchange/optimizer_state.h"
#include "exchange/snr.h"

namespace shoestring {
namespace {

// In the order in which they are written, so that the weights get what the moments leave.
enum Kind : uint8_t { kSecondMoments, kFirstMoments, kWeights };
using Groups = std::array<std::vector<Draft*>, 3>;

Groups group_by_kind(Drafts drafts) {
  Groups groups;
  for (Draft* draft : drafts) {
    const Entry& entry = draft->entry;
    const StateKind state = classify_state(entry.tensor.name);
    // Where one optimizer has squares under a name, another may have a mean.
    const bool is_square = state == StateKind::kSecondMoment && entry.nonnegative;
    groups[is_square          ? kSecondMoments
           : is_moment(state) ? kFirstMoments
                              : kWeights]
        .push_back(draft);
  }
  return groups;
}

// Training makes its moments anew, but keeps any error in the weights. So a moment's value gets an
// eighth of a weight's bits. A weight with no base has much more to say, and counts eight times.
double claim_of(const Groups& groups, Kind kind) {
  double claim = 0;
  for (const Draft* draft : groups[kind]) {
    const double weight = kind != kWeights ? 1 : draft->entry.slot ? 8 : 64;
    claim += weight * static_cast<double>(draft->tiling.values());
  }
  return claim;
}

uint64_t share_of(const Groups& groups, Kind kind, uint64_t limit) {
  const double claims = claim_of(groups, kSecondMoments) + claim_of(groups, kFirstMoments) +
                        claim_of(groups, kWeights);
  return groups[kind].empty() ? 0 : fraction_of(limit, claim_of(groups, kind) / claims);
}

// Returns what they cost, or nothing if that is over the limit.
std::optional<uint64_t> write_exactly_within(Heap& heap, Drafts drafts, uint64_t limit,
                                             int threads) {
  if (!may_fit_exactly(drafts, limit) || measure_exactly(drafts, limit, threads) > limit)
    return std::nullopt;
  heap.start_wave();
  heap.write_exactly(drafts);
  return cost_of(drafts);
}

}  // namespace

std::optional<uint64_t> write_under_cap(Heap& heap, Drafts drafts, uint64_t limit, Effort effort,
                                        int threads) {
  if (write_exactly_within(heap, drafts, limit, threads)) return std::nullopt;
  Groups groups = group_by_kind(drafts);
  SecondMoments second_moments(groups[kSecondMoments], threads);
  if (second_moments.least() > limit) return second_moments.least();
  drop_stale_bases(groups[kFirstMoments], threads);

  // A kind that is exact within its share leaves the rest of that to the others.
  uint64_t spare = limit - second_moments.least();
  for (const Kind kind : {kWeights, kFirstMoments, kSecondMoments}) {
    if (groups[kind].empty()) continue;
    const uint64_t own = kind == kSecondMoments ? second_moments.least() : 0;
    const auto cost =
        write_exactly_within(heap, groups[kind], own + share_of(groups, kind, spare), threads);
    if (!cost) continue;
    spare = spare + own - *cost;
    groups[kind].clear();
  }

  for (const Kind kind : {kSecondMoments, kFirstMoments, kWeights}) {
    if (groups[kind].empty()) continue;
    heap.start_wave();
    const uint64_t share = share_of(groups, kind, spare);
    if (kind == kSecondMoments) {
      const uint64_t least = second_moments.least();
      spare -= second_moments.write_within(heap, least + share) - least;
    } else {
      spare -= write_within(heap, groups[kind], share, kind == kWeights ? effort : Effort::kFast,
                            threads);
    }
    groups[kind].clear();
  }
  return std::nullopt;
}

void write_above_snr(Heap& heap, Drafts drafts, double snr, Effort effort, int threads) {
  const Groups groups = group_by_kind(drafts);
  heap.start_wave();
  SecondMoments(groups[kSecondMoments], threads).write_above_snr(heap, snr);
  for (const Kind kind : {kFirstMoments, kWeights}) {
    heap.start_wave();
    for (const Drafts batch : cut_into_batches(groups[kind], 2 * values_in(groups[kind]))) {
      fit_snr(batch, snr, kind == kWeights ? effort : Effort::kFast, threads);
      heap.write_coded(batch);
    }
  }
}

}  // namespace shoestring
