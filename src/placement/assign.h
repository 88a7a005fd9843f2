// Sharing items that have several costs among ranks.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "shoestring/placement.h"

namespace shoestring::placement {

enum Cost : uint8_t { kBytes, kWork, kState, kCostCount };
using Costs = std::array<uint64_t, kCostCount>;
using Owners = std::vector<size_t>;

// The items, and how one placement of them compares with another.
class Problem {
 public:
  // No rank's state may pass `most_state`. Throws Error and Unsupported.
  Problem(std::vector<Costs> costs, size_t ranks, uint64_t most_state = UINT64_MAX);

  const std::vector<Costs>& items() const { return items_; }
  size_t ranks() const { return ranks_; }

  // The mean load, or what the largest items force on some rank.
  uint64_t lower_bound(Cost cost) const;

  std::vector<Costs> loads(const Owners& owners) const;
  bool fits(const Costs& load) const { return load[kState] <= most_state_; }

  // A load's largest ratio to a bound, and a smooth stand-in for it that can be summed over ranks.
  double worst(const Costs& load) const;
  double strain(const Costs& load) const;

  // The largest `worst`, or infinity if a rank does not fit.
  double worst(const Owners& owners) const;

  // Positions by falling key, equal ones in order.
  template <class Key>
  std::vector<size_t> largest_first(const Key& key) const {
    std::vector<size_t> order(items_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return key(items_[i]); });
    return order;
  }

 private:
  std::vector<Costs> items_;
  size_t ranks_;
  uint64_t most_state_;
  std::array<double, kCostCount> weights_{};
};

inline Costs operator+(Costs sum, const Costs& more) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += more[i];
  return sum;
}

inline Costs operator-(Costs rest, const Costs& less) {
  for (size_t i = 0; i < rest.size(); ++i) rest[i] -= less[i];
  return rest;
}

// The largest item first, each to the least loaded rank. Ties go to the lower number.
Owners greedy(const Problem& problem, Cost cost);

// Never worse than `greedy` on any cost, by `Problem::worst`.
Owners balanced(const Problem& problem);

// Throws Unsupported if there are too many items.
Owners exact(const Problem& problem);

}  // namespace shoestring::placement
