#include "budget/cap.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <unordered_set>
#include <utility>

#include "budget/distortion.h"
#include "budget/fixed_codec.h"
#include "budget/limit.h"
#include "budget/rank_search.h"
#include "budget/small_tensors.h"
#include "budget/step_search.h"

namespace shoestring {
namespace {

using Group = std::vector<TensorJob*>;

bool is_full(uint64_t cost, uint64_t limit) { return cost >= fraction_of(limit, 0.985); }

// `fill` codes jobs lossily within a limit.
void fit_group(Group group, uint64_t limit, int threads,
               const std::function<void(Jobs, uint64_t)>& fill) {
  while (!group.empty()) {
    fill(group, limit);

    // Some tensors, constant or barely touched, are smaller exact. The others get what that frees.
    const uint64_t limit_before = limit;
    std::erase_if(group, [&](TensorJob* job) {
      const uint64_t cost = cost_of(*job);
      if (cost == 0 || !try_exact({&job, 1}, cost, threads)) return false;
      limit -= cost_of(*job);
      return true;
    });
    if (limit == limit_before || is_full(cost_of(group), limit)) return;
  }
}

void fit_role(const Group& group, uint64_t limit, int threads) {
  if (try_exact(group, limit, threads)) return;
  // Buffers are not terms of one loss: each has a unit of its own.
  const Steps steps = group[0]->entry.role == Role::kBuffer ? Steps::kProportional : Steps::kShared;
  fit_group(group, limit, threads,
            [&](Jobs jobs, uint64_t bytes) { fill_with_auto(jobs, steps, bytes, threads); });
}

// A role's jobs coded with factors, on copies.
class LowRankTrial {
 public:
  LowRankTrial(const Group& originals, uint64_t limit, int threads)
      : originals_(originals), threads_(threads) {
    if (originals[0]->entry.role == Role::kBuffer) return;
    for (const TensorJob* job : originals) group_.push_back(&copies_.emplace_back(job->uncoded()));
    fit_group(group_, limit, threads, [&](Jobs jobs, uint64_t bytes) {
      clear(jobs);
      const std::optional<Factoring> factoring = add_factors(jobs, bytes, {}, threads);
      if (factoring) {
        has_factors_ = true;
        fill_tiles(jobs, factoring->steps, bytes, threads);
      } else if (has_factors_) {
        fill_with_auto(jobs, Steps::kShared, bytes, threads);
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
  std::deque<TensorJob> copies_;
  Group group_;
  bool has_factors_ = false;
  bool is_clear_gain_ = false;
};

double weight(const Group& group) { return std::sqrt(values_in(group)); }

// The smallest first.
std::vector<Group> group_by_role(Jobs jobs) {
  std::map<Role, Group> by_role;
  for (TensorJob* job : jobs) by_role[job->entry.role].push_back(job);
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
    std::vector<Group> unfinished;
    for (size_t i = 0; i < groups.size(); ++i) {
      double weights = 0;
      for (const Group& group : std::span(groups).subspan(i)) weights += weight(group);
      const uint64_t share = fraction_of(left, weight(groups[i]) / weights);
      fit_role(groups[i], share, threads);
      const uint64_t cost = cost_of(groups[i]);
      left -= cost;
      if (std::ranges::all_of(groups[i], &TensorJob::is_exact) ||
          leaves_bytes_unused(cost, share)) {
        open -= cost;
      } else {
        unfinished.push_back(groups[i]);
      }
    }
    if (is_full(limit - left, limit) || unfinished.size() == groups.size()) return;
    groups = std::move(unfinished);
  }
}

// The best effort starts from what the fast one gives, and lets factors take over each role in
// which they do better with the same bytes. A lone role that is sure to gain skips the start.
void fit_roles(Jobs jobs, uint64_t limit, Effort effort, int threads) {
  limit_steps(jobs, limit);
  const std::vector<Group> groups = group_by_role(jobs);
  if (effort == Effort::kBest && groups.size() == 1) {
    if (try_exact(jobs, limit, threads)) return;
    LowRankTrial trial(groups[0], limit, threads);
    if (trial.is_clear_gain()) {
      trial.take_over();
      return;
    }
    share_among(groups, limit, threads);
    trial.take_over_if_better();
    return;
  }
  share_among(groups, limit, threads);
  if (effort == Effort::kFast) return;
  const auto room_for = [&](const Group& group) { return limit - cost_of(jobs) + cost_of(group); };
  for (const Group& group : groups) {
    if (std::ranges::all_of(group, &TensorJob::is_exact)) continue;
    LowRankTrial(group, room_for(group), threads).take_over_if_better();
  }
  // Factors may have left a role with nothing more to say, and its bytes to the others.
  for (const Group& group : groups) {
    if (!leaves_bytes_unused(cost_of(jobs), limit) ||
        std::ranges::all_of(group, &TensorJob::is_exact))
      continue;
    if (std::ranges::all_of(group, &Bytes::empty, &TensorJob::context))
      fit_role(group, room_for(group), threads);
    LowRankTrial(group, room_for(group), threads).take_over_if_better();
  }
}

}  // namespace

void fit_cap(Jobs jobs, uint64_t limit, Effort effort, int threads) {
  Group statistics;
  Group others;
  for (TensorJob* job : jobs) (job->entry.is_statistic() ? statistics : others).push_back(job);
  const Group scales = choose_scales(others, limit);
  const bool mixed = !scales.empty() || group_by_role(jobs).size() > 1;
  if (mixed && try_exact(jobs, limit, threads)) return;

  Group relative;
  for (const Group& group : {statistics, scales}) {
    if (group.empty() || relative.size() + group.size() == jobs.size()) continue;
    if (try_relative(group, limit - cost_of(relative), threads))
      relative.insert(relative.end(), group.begin(), group.end());
  }
  const std::unordered_set<const TensorJob*> is_relative(relative.begin(), relative.end());
  Group rest;
  std::ranges::copy_if(jobs, std::back_inserter(rest),
                       [&](const TensorJob* job) { return !is_relative.contains(job); });
  fit_roles(rest, limit - cost_of(relative), effort, threads);
  if (relative.empty() || !leaves_bytes_unused(cost_of(jobs), limit)) return;
  // With nothing else left to spend on, those take what remains.
  if (try_exact(relative, limit - cost_of(rest), threads)) return;
  const auto is_kept = [&](const Group& group) {
    return !group.empty() && is_relative.contains(group[0]);
  };
  const auto room_for = [&](const Group& group) { return limit - cost_of(jobs) + cost_of(group); };
  if (is_kept(scales)) refine_relative(scales, room_for(scales), threads);
  if (is_kept(statistics)) fit_roles(statistics, room_for(statistics), effort, threads);
}

}  // namespace shoestring
