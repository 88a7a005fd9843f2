// Which activations to keep and which to compute again, so that a training step fits a budget.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shoestring/chain.h"
#include "shoestring/schedule.h"

namespace shoestring::recompute {

enum class Mode : uint8_t {
  kAuto,   // exact up to 500 stages
  kExact,  // the fastest persistent schedule, with sizes rounded up to slots
  kFast,   // the same among those that recompute a stage at most once, or else a binomial one
};

struct PlanOptions {
  Mode mode = Mode::kAuto;
  size_t slots = 500;  // that the budget is cut into; the fast mode takes four times as many
};

struct Plan {
  Schedule schedule;
  uint64_t peak;
  double time;      // the loss included
  double overhead;  // the share of time on top of that with no recomputation
  Mode mode;        // the one that ran
  uint64_t slot_bytes;
  // The stages whose Fe keeps only their dear part, and whose B first recomputes the rest.
  std::vector<size_t> partial{};
};

// A schedule whose replay stays within `budget`, which includes x[0]. It is persistent: what it
// stores stays until its backward step.
//
// Throws BudgetTooSmall with the least budget that works, Unsupported if the planner's table would
// pass 2 GiB, and Error.
Plan plan(const Chain& chain, uint64_t budget, const PlanOptions& options = {});

// The results in a stage that take most of its time, such as those of matrix products.
struct DearPart {
  int64_t bytes;
  double rest_time;  // to recompute all else from them
};

// As `plan`, but it also tries to keep only the dear parts of stages, if there are at most 200.
Plan plan_within_stages(const Chain& chain, std::span<const std::optional<DearPart>> parts,
                        uint64_t budget, const PlanOptions& options = {});

struct CurvePoint {
  uint64_t peak;
  double time;
};

// From the least budget to that of no recomputation, each point faster than the one before. Slots
// are cut from the last, so `plan` may do a little better at any one. Throws as `plan` does.
std::vector<CurvePoint> tradeoff(const Chain& chain, const PlanOptions& options = {});

}  // namespace shoestring::recompute
