// Planners for chains that are too long for the exact one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "recompute/least_memory.h"
#include "recompute/rules.h"

namespace shoestring::recompute {

// The least recomputation from each stage to the loss, if no stage is recomputed twice. The time
// to fill it is in proportion to its size.
class OnceTable {
 public:
  // Throws Unsupported.
  OnceTable(const Stages& stages, const Slots& slots);

  bool has_plan(int64_t bytes) const { return cost(0, bytes) < kNever; }

  // A Chooser, for bytes that have a plan.
  size_t choose(size_t s, size_t t, int64_t bytes) const;

 private:
  float cost(size_t s, int64_t bytes) const {
    return bytes < 0 ? kNever : costs_[(slots_.within(bytes) * (stages_.loss + 1)) + s];
  }

  // Calls `take(j, bytes)` with what a split at j or before needs, until that passes `most`.
  template <class Take>
  void for_each_split(size_t s, int64_t most, const Take& take) const;

  const Stages& stages_;
  Slots slots_;
  std::vector<float> costs_;  // by slots and then stage
};

// A Chooser for any budget that works. It splits as near as it can to where Griewank's binomial
// rule would if all stages were alike.
size_t choose_binomially(const Stages& stages, const LeastMemory& least, size_t s, size_t t,
                         int64_t bytes);

}  // namespace shoestring::recompute
