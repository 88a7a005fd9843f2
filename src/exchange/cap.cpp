#include "exchange/cap.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "exchange/distortion.h"
#include "exchange/rank_search.h"
#include "exchange/step_search.h"

namespace shoestring {
namespace {

using Group = std::vector<Draft*>;

// What tensors must have in common to share a step: their role, and for an optimizer whether they
// are second moments, which are squares and so on a scale of their own.
using Unit = std::pair<Role, bool>;
Unit unit_of(const Draft* draft) {
  const Entry& entry = draft->entry;
  return {entry.role, entry.role == Role::kOptimizer && entry.nonnegative};
}

bool is_full(uint64_t cost, uint64_t limit) { return cost >= fraction_of(limit, 0.985); }

// Whether more is left over than a search would leave: the tensors have nothing more to say.
bool is_sated(uint64_t cost, uint64_t limit) { return cost + 32 < fraction_of(limit, 0.96); }

// Gives running statistics the finest relative precision that is worth its part of the cap.
bool try_relative(Drafts statistics, uint64_t limit, int threads) {
  struct Offer {
    double tolerance;
    double part_of_cap;
  };
  constexpr std::array<Offer, 6> kOffers = {{{0x1p-16, 1.0 / 32},
                                             {0x1p-12, 1.0 / 16},
                                             {0x1p-9, 1.0 / 12},
                                             {0x1p-7, 1.0 / 8},
                                             {0x1p-5, 1.0 / 4},
                                             {0x1p-4, 1.0 / 3}}};
  return try_exact(statistics, limit / 32, threads) ||
         std::ranges::any_of(kOffers, [&](const Offer& offer) {
           return try_codec(statistics, CodecId::kRelative, offer.tolerance,
                            fraction_of(limit, offer.part_of_cap), threads);
         });
}

// `fill` codes drafts lossily within a limit.
void spend(Group group, uint64_t limit, int threads,
           const std::function<void(Drafts, uint64_t)>& fill) {
  while (!group.empty()) {
    fill(group, limit);

    // Some tensors, constant or barely touched, are smaller exact. The others get what that frees.
    const uint64_t limit_before = limit;
    std::erase_if(group, [&](Draft* draft) {
      const uint64_t cost = cost_of(*draft);
      if (cost == 0 || !try_exact({&draft, 1}, cost, threads)) return false;
      limit -= cost_of(*draft);
      return true;
    });
    if (limit == limit_before || is_full(cost_of(group), limit)) return;
  }
}

void fit_role(const Group& group, uint64_t limit, int threads) {
  if (try_exact(group, limit, threads)) return;
  // Buffers are not terms of one loss: each has a unit of its own.
  const Steps steps = group[0]->entry.role == Role::kBuffer ? Steps::kProportional : Steps::kShared;
  spend(group, limit, threads,
        [&](Drafts drafts, uint64_t bytes) { fill_with_auto(drafts, steps, bytes, threads); });
}

// A role's drafts coded with factors, on copies.
class Rival {
 public:
  Rival(const Group& originals, uint64_t limit, int threads)
      : originals_(originals), threads_(threads) {
    if (originals[0]->entry.role == Role::kBuffer) return;
    for (const Draft* draft : originals) group_.push_back(&copies_.emplace_back(draft->uncoded()));
    spend(group_, limit, threads, [&](Drafts drafts, uint64_t bytes) {
      clear(drafts);
      const std::optional<Factoring> factoring = add_factors(drafts, bytes, {}, threads);
      if (factoring) {
        has_factors_ = true;
        fill_tiles(drafts, factoring->steps, bytes, threads);
      } else if (has_factors_) {
        fill_with_auto(drafts, Steps::kShared, bytes, threads);
      }
      is_clear_gain_ = factoring && factoring->is_clear_gain;
    });
  }

  bool is_clear_gain() const { return is_clear_gain_; }

  void take_over() {
    for (size_t i = 0; i < group_.size(); ++i) *originals_[i] = std::move(copies_[i]);
  }

  void take_over_if_better() {
    if (has_factors_ && squared_error(group_, threads_) < squared_error(originals_, threads_)) {
      take_over();
    }
  }

 private:
  const Group& originals_;
  int threads_;
  std::deque<Draft> copies_;
  Group group_;
  bool has_factors_ = false;
  bool is_clear_gain_ = false;
};

double weight(const Group& group) { return std::sqrt(values_in(group)); }

// The smallest first.
std::vector<Group> group_by_role(Drafts drafts) {
  std::map<Unit, Group> by_role;
  for (Draft* draft : drafts) by_role[unit_of(draft)].push_back(draft);
  std::vector<Group> groups;
  groups.reserve(by_role.size());
  for (auto& [role, group] : by_role) groups.push_back(std::move(group));
  std::ranges::stable_sort(groups, {}, weight);
  return groups;
}

// Roles share bytes, not a step, so that scales do not matter. Shares go by the square root of a
// role's size: a small one is cheap to send well.
void share_among(std::vector<Group> groups, uint64_t limit, int threads) {
  // What a role leaves goes to those after it. If too much is left in the end, the roles that had
  // no use for their whole share are done, and the others share the rest.
  for (uint64_t open = limit; !groups.empty();) {
    uint64_t left = open;
    std::vector<Group> hungry;
    for (size_t i = 0; i < groups.size(); ++i) {
      double weights = 0;
      for (const Group& group : std::span(groups).subspan(i)) weights += weight(group);
      const uint64_t share = fraction_of(left, weight(groups[i]) / weights);
      fit_role(groups[i], share, threads);
      const uint64_t cost = cost_of(groups[i]);
      left -= cost;
      if (std::ranges::all_of(groups[i], &Draft::is_exact) || is_sated(cost, share)) {
        open -= cost;
      } else {
        hungry.push_back(groups[i]);
      }
    }
    if (is_full(limit - left, limit) || hungry.size() == groups.size()) return;
    groups = std::move(hungry);
  }
}

// The best effort starts from what the fast one gives, and lets factors take over each role in
// which they do better with the same bytes. A lone role that is sure to gain skips the start.
void fit_roles(Drafts drafts, uint64_t limit, Effort effort, int threads) {
  const std::vector<Group> groups = group_by_role(drafts);
  if (effort == Effort::kBest && groups.size() == 1) {
    if (try_exact(drafts, limit, threads)) return;
    Rival rival(groups[0], limit, threads);
    if (rival.is_clear_gain()) {
      rival.take_over();
      return;
    }
    share_among(groups, limit, threads);
    rival.take_over_if_better();
    return;
  }
  share_among(groups, limit, threads);
  if (effort == Effort::kFast) return;
  const auto room_for = [&](const Group& group) {
    return limit - cost_of(drafts) + cost_of(group);
  };
  for (const Group& group : groups) {
    if (std::ranges::all_of(group, &Draft::is_exact)) continue;
    Rival(group, room_for(group), threads).take_over_if_better();
  }
  // Factors may have left a role with nothing more to say, and its bytes to the others.
  for (const Group& group : groups) {
    if (!is_sated(cost_of(drafts), limit) || std::ranges::all_of(group, &Draft::is_exact)) continue;
    if (std::ranges::all_of(group, &Bytes::empty, &Draft::factors))
      fit_role(group, room_for(group), threads);
    Rival(group, room_for(group), threads).take_over_if_better();
  }
}

}  // namespace

uint64_t fraction_of(uint64_t bytes, double fraction) {
  return std::min(bytes, static_cast<uint64_t>(static_cast<double>(bytes) * fraction));
}

void fit_cap(Drafts drafts, uint64_t limit, Effort effort, int threads) {
  Group statistics;
  Group others;
  for (Draft* draft : drafts) (draft->entry.is_statistic() ? statistics : others).push_back(draft);
  const bool mixed = std::ranges::any_of(
      drafts, [&](const Draft* draft) { return unit_of(draft) != unit_of(drafts[0]); });
  if (mixed && try_exact(drafts, limit, threads)) return;

  if (!statistics.empty() && !others.empty() && try_relative(statistics, limit, threads)) {
    fit_roles(others, limit - cost_of(statistics), effort, threads);
    if (!is_sated(cost_of(drafts), limit)) return;
    // With nothing else left to spend on, the statistics take the rest.
    fit_roles(statistics, limit - cost_of(others), effort, threads);
    return;
  }
  fit_roles(drafts, limit, effort, threads);
}

}  // namespace shoestring
