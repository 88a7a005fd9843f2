// Sync's plan for a budget: the parts that take turns, and the sizes of their messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "collective/outer_rule.h"
#include "collective/shares.h"
#include "shoestring/sync.h"

namespace shoestring {

// Slabs from all over the model, so that equal bytes for each value suit every part.
struct Part {
  std::vector<Slab> slabs{};
  std::vector<size_t> rows{};  // each slab's place among all of them
  Bucket bucket{};             // has the slabs as its tensors
  double cost = 0;             // of a meeting, in bytes of the budget
  bool is_minor = false;  // It is all of a cohort, and has under half the values of a usual part.
};

struct SyncPlan {
  double budget = 0;  // for a step; without one, the parts have no messages
  OuterRule rule{};   // whose period is longer than its own if messages would be too small
  uint64_t delay = 0;
  std::vector<Part> parts{};
};

// They do not depend on the budget or the ranks.
std::vector<Slab> cut_into_slabs(std::span<const Tensor> layout);

// `cohorts` are as in SyncOptions. Throws Error.
SyncPlan plan_sync(std::span<const Tensor> layout, std::span<const size_t> cohorts, size_t ranks,
                   double budget);

// How many packets' worth of bytes a rank sends in a meeting.
double copies_sent(size_t ranks);

}  // namespace shoestring
