#include "exchange/cap.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <unordered_set>
#include <utility>

#include "exchange/distortion.h"
#include "exchange/rank_search.h"
#include "exchange/small.h"
#include "exchange/step_search.h"

namespace shoestring {
namespace {

using Group = std::vector<Draft*>;

bool is_full(uint64_t cost, uint64_t limit) { return cost >= fraction_of(limit, 0.985); }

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
  std::map<Role, Group> by_role;
  for (Draft* draft : drafts) by_role[draft->entry.role].push_back(draft);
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
  limit_steps(drafts, limit);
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

bool is_sated(uint64_t cost, uint64_t limit) { return cost + 32 < fraction_of(limit, 0.96); }

void fit_cap(Drafts drafts, uint64_t limit, Effort effort, int threads) {
  Group statistics;
  Group others;
  for (Draft* draft : drafts) (draft->entry.is_statistic() ? statistics : others).push_back(draft);
  const Group scales = choose_scales(others, limit);
  const bool mixed = !scales.empty() || group_by_role(drafts).size() > 1;
  if (mixed && try_exact(drafts, limit, threads)) return;

  Group relative;
  for (const Group& group : {statistics, scales}) {
    if (group.empty() || relative.size() + group.size() == drafts.size()) continue;
    if (try_relative(group, limit - cost_of(relative), threads))
      relative.insert(relative.end(), group.begin(), group.end());
  }
  const std::unordered_set<const Draft*> is_relative(relative.begin(), relative.end());
  Group rest;
  std::ranges::copy_if(drafts, std::back_inserter(rest),
                       [&](const Draft* draft) { return !is_relative.contains(draft); });
  fit_roles(rest, limit - cost_of(relative), effort, threads);
  if (relative.empty() || !is_sated(cost_of(drafts), limit)) return;
  // With nothing else left to spend on, those take what remains.
  if (try_exact(relative, limit - cost_of(rest), threads)) return;
  const auto is_kept = [&](const Group& group) {
    return !group.empty() && is_relative.contains(group[0]);
  };
  const auto room_for = [&](const Group& group) {
    return limit - cost_of(drafts) + cost_of(group);
  };
  if (is_kept(scales)) refine_relative(scales, room_for(scales), threads);
  if (is_kept(statistics)) fit_roles(statistics, room_for(statistics), effort, threads);
}

}  // namespace shoestring
