#include <string>

#include "base/interrupt.h"
#include "placement/assign.h"
#include "shoestring/error.h"

namespace shoestring::placement {

Owners exact(const Problem& problem) {
  constexpr size_t kMostItems = 20;
  const std::vector<Costs>& items = problem.items();
  if (items.size() > kMostItems) {
    throw Unsupported("the exact search takes at most " + std::to_string(kMostItems) +
                      " blocks, not " + std::to_string(items.size()));
  }
  const auto order = problem.largest_first([&](const Costs& item) { return problem.worst(item); });
  Owners best = greedy(problem, kState);
  double best_ratio = problem.worst(best);
  Owners owners(items.size());
  std::vector<Costs> loads(std::min(problem.ranks(), items.size()));
  uint64_t steps = 0;

  const auto search = [&](const auto& self, size_t placed, double ratio) -> void {
    if (placed == items.size()) {
      best = owners;
      best_ratio = ratio;
      return;
    }
    if (++steps % 1024 == 0) poll_interrupt();
    const Costs& item = items[order[placed]];
    for (auto load = loads.begin(); load != loads.end() && ratio < best_ratio; ++load) {
      const double next = std::max(ratio, problem.worst(*load + item));
      // Ranks with equal loads lead to the same.
      if (next >= best_ratio || std::find(loads.begin(), load, *load) != load) continue;
      owners[order[placed]] = static_cast<size_t>(load - loads.begin());
      *load = *load + item;
      self(self, placed + 1, next);
      *load = *load - item;
    }
  };
  // Nothing beats the bounds, so the search ends if it meets them.
  search(search, 0,
         problem.worst(Costs{problem.lower_bound(kBytes), problem.lower_bound(kWork), 0}));
  return best;
}

}  // namespace shoestring::placement
