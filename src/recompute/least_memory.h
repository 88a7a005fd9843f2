// The least memory in which each run of stages can be done at all, in true bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "recompute/rules.h"

namespace shoestring::recompute {

class LeastMemory {
 public:
  explicit LeastMemory(const Stages& stages);

  int64_t of(size_t s, size_t t) const { return table_[(t * (t + 1) / 2) + s]; }

  bool can_keep(size_t s, size_t t, int64_t bytes) const { return keeping(s, t) <= bytes; }
  // It is for the caller to check `Stages::to_split`, which is the same for every j.
  bool can_split(size_t s, size_t j, size_t t, int64_t bytes) const {
    return splitting(s, j, t) <= bytes;
  }

 private:
  int64_t keeping(size_t s, size_t t) const {
    return std::max(stages_.to_keep(s, t), s == t ? 0 : stages_.xbar[s + 1] + of(s + 1, t));
  }
  int64_t splitting(size_t s, size_t j, size_t t) const {
    return std::max(stages_.x[j] + of(j, t), of(s, j - 1));
  }

  const Stages& stages_;
  std::vector<int64_t> table_;
};

}  // namespace shoestring::recompute
