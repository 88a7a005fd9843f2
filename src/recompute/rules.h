// The two ways to start on stages s to t, which every planner chooses between.
//
// The task is to get from the input of s and the gradient after t to the gradient of that input.
// Its memory covers the former gradient, but not the input.
//   Keep:       Fe_s, then s + 1 to t in xbar[s + 1] less, then B_s.
//   Split at j: CF_s and Fn up to j - 1, then j to t in x[j] less, then s to j - 1.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "shoestring/chain.h"
#include "shoestring/schedule.h"

namespace shoestring::recompute {

inline constexpr float kNever = std::numeric_limits<float>::infinity();

// A chain in which the loss is a stage like any other, with no forward pass and no output.
struct Stages : Profile {
  explicit Stages(const Chain& chain);

  // The memory that each way needs for its own operations.
  int64_t to_keep(size_t s, size_t t) const {
    return xbar[s + 1] + std::max(x[t + 1] + ftmp[s], x[s + 1] + btmp[s]);
  }
  // This is the most for any j. `widest` comes from `widen`, for each stage from s to t - 1.
  int64_t to_split(size_t t, int64_t widest) const { return x[t + 1] + widest; }
  int64_t widen(int64_t widest, size_t s, size_t stage) const {
    return std::max(widest, (stage == s ? 0 : x[stage]) + x[stage + 1] + ftmp[stage]);
  }
  int64_t to_split_from(size_t s, size_t t) const;

  // The memory for s to t with no recomputation.
  int64_t to_keep_all(size_t s, size_t t) const;

  size_t loss;
  std::vector<float> before;  // the forward time of the stages before each, in a unit of its own
};

// Whole slots of memory.
struct Slots {
  Slots(int64_t budget, size_t wanted);

  size_t needed(int64_t bytes) const { return static_cast<size_t>((bytes + unit - 1) / unit); }
  size_t within(int64_t bytes) const { return std::min(static_cast<size_t>(bytes / unit), count); }

  int64_t unit;
  size_t count;
};

// Gives the j to split at, or s to keep. What it picks must fit in `bytes`.
using Chooser = std::function<size_t(size_t s, size_t t, int64_t bytes)>;

// Follows the choices through the whole chain, in true bytes. `bytes` does not cover x[0].
Schedule unfold(const Stages& stages, int64_t bytes, const Chooser& choose);

// Throws Unsupported if a table of this many floats is too large.
void check_table_size(double floats);

}  // namespace shoestring::recompute
