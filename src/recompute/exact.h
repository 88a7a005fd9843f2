// The Rotor recurrence: the least recomputation for every run of stages in every number of slots.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/memory.h"
#include "kernels/min_plus.h"
#include "recompute/least_memory.h"
#include "recompute/rules.h"

namespace shoestring::recompute {

class ExactTable {
 public:
  // Throws Unsupported.
  ExactTable(const Stages& stages, const Slots& slots);

  // A Chooser. It goes by the true bytes that are left, and so wins back part of the rounding.
  size_t choose(size_t s, size_t t, int64_t bytes, const LeastMemory& least) const;

 private:
  struct Needs {
    size_t to_keep;
    size_t to_split;
  };

  // The table is cut by memory into layers. One needs only those below it, and stays in the cache.
  size_t place(size_t s, size_t t) const { return (s * ((2 * stages_.loss) + 1 - s) / 2) + t; }
  Lanes& cell(size_t layer, size_t s, size_t t) const {
    return cells_[(layer * layer_size_) + place(s, t)];
  }
  Lanes with_less(size_t slots, size_t layer, size_t s, size_t t) const;
  void fill_columns(size_t layer, size_t first, std::span<const Needs> needs,
                    std::span<LaneGroup> rests);

  // The cost in these bytes, or with `is_hopeful` in the fewest slots from there that will do.
  float cost(size_t s, size_t t, int64_t bytes, bool is_hopeful) const;

  const Stages& stages_;
  Slots slots_;
  size_t layer_size_;
  std::shared_ptr<uint8_t> memory_;
  Lanes* cells_;
};

}  // namespace shoestring::recompute
