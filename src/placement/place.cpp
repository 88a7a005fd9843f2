#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>

#include "base/interrupt.h"
#include "base/text.h"
#include "placement/assign.h"
#include "placement/axis.h"
#include "placement/state.h"
#include "shoestring/error.h"
#include "shoestring/placement.h"

namespace shoestring::placement {
namespace {

constexpr uint64_t kLeastLimit = 16;
constexpr uint64_t kMostLimit = 1 << 16;
constexpr uint64_t kMostCopies = 16;

Owners solve(const Problem& problem, Method method) {
  if (method == Method::kGreedy) return greedy(problem, kBytes);
  return method == Method::kExact ? exact(problem) : balanced(problem);
}

// Fills in all but the owners and the loads.
Problem cut_all(const std::vector<Parameter>& parameters, size_t ranks, const PlaceOptions& options,
                Placement& placement) {
  placement.limit = options.blocking.limit;
  placement.width = options.width;
  placement.is_compact = options.is_compact;
  std::vector<Costs> costs;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterCut parameter(parameters[i], options);
    placement.merged.push_back(parameter.merged());
    for (const Block& block : parameter.blocks()) {
      costs.push_back(parameter.costs_of(block.shape));
      placement.blocks.push_back({block, i, 0, parameter.sides_of(block.shape)});
    }
    check_block_count(costs.size());
  }
  return {std::move(costs), ranks, options.budget.value_or(UINT64_MAX)};
}

struct Estimate {
  double blocks = 0;
  double state = 0;  // a lower bound on the largest rank's
};

Estimate estimate(const std::vector<Parameter>& parameters, size_t ranks,
                  const PlaceOptions& options) {
  poll_interrupt();
  Estimate result;
  double total = 0;
  for (const Parameter& each : parameters) {
    const ParameterCut parameter(each, options);
    parameter.for_each_shape([&](const Shape& block, double count) {
      const auto state = static_cast<double>(parameter.costs_of(block)[kState]);
      total += count * state;
      result.blocks += count;
      result.state = std::max(result.state, state);
    });
  }
  result.state = std::max(result.state, total / static_cast<double>(ranks) * (1 - 1e-12));
  return result;
}

// The ways to cut, from the best preconditioner to the least state.
std::vector<PlaceOptions> candidates(PlaceOptions options) {
  const uint64_t first = options.blocking.limit;
  const uint64_t least = std::min(first, kLeastLimit);
  const uint64_t quarter = std::max(first / 4, least);
  std::vector<PlaceOptions> found;
  if (options.width || options.is_compact) return {options};  // The caller has chosen.
  // State does not fall steadily with the limit, as slivers come and go, so each is tried.
  for (uint64_t limit = first; limit >= (options.all_sides ? least : quarter); --limit) {
    found.push_back(options);
    found.back().blocking.limit = limit;
  }
  if (options.all_sides) return found;
  for (const bool is_compact : {false, true}) {
    options.is_compact = is_compact;
    for (uint64_t width = first; width >= (is_compact ? least : quarter); width = width * 7 / 8) {
      options.width = width;
      found.push_back(options);
    }
  }
  options.width = least;
  found.push_back(options);
  return found;
}

PlaceOptions first_that_fits(const std::vector<Parameter>& parameters, size_t ranks,
                             const PlaceOptions& options, uint64_t budget) {
  const auto state_of = [&](const PlaceOptions& candidate) {
    poll_interrupt();
    Placement unused;
    const Problem problem = cut_all(parameters, ranks, candidate, unused);
    const Owners owners = greedy(problem, options.method == Method::kGreedy ? kBytes : kState);
    uint64_t state = 0;
    for (const Costs& load : problem.loads(owners)) state = std::max(state, load[kState]);
    return state;
  };
  std::vector<std::pair<double, PlaceOptions>> bounds;
  for (const PlaceOptions& candidate : candidates(options)) {
    const auto [blocks, bound] = estimate(parameters, ranks, candidate);
    if (blocks > kMaxBlocks && !bounds.empty()) continue;
    if (bound <= static_cast<double>(budget) && state_of(candidate) <= budget) return candidate;
    bounds.emplace_back(std::ceil(bound), candidate);
  }

  // Among equal bounds the largest limit comes first, as it has the fewest blocks.
  std::ranges::stable_sort(bounds, {}, [](const auto& pair) { return pair.first; });
  uint64_t least = UINT64_MAX;
  for (const auto& [bound, candidate] : bounds) {
    if (bound < static_cast<double>(least)) least = std::min(least, state_of(candidate));
  }
  throw BudgetTooSmall("a budget of " + std::to_string(budget) + " bytes a rank is too small: " +
                           "the least that works is " + std::to_string(least),
                       least);
}

}  // namespace

Method parse_method(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"balanced", "greedy", "exact"};
  return static_cast<Method>(choose("method", name, kNames));
}

Placement place(const std::vector<Parameter>& parameters, size_t ranks,
                const PlaceOptions& options) {
  if (ranks < 1) throw Error("there must be at least one rank");
  if (options.blocking.limit < 1 || options.blocking.limit > kMostLimit) {
    throw Error("the limit on a block's axes must be from 1 to " + std::to_string(kMostLimit));
  }
  for (const Parameter& parameter : parameters) {
    if (parameter.copies > kMostCopies) throw Error("copies must be from 0 to 16");
  }
  if (options.width == 0) throw Error("the width must be at least 1");
  const PlaceOptions chosen =
      options.budget ? first_that_fits(parameters, ranks, options, *options.budget) : options;
  Placement placement;
  const Problem problem = cut_all(parameters, ranks, chosen, placement);
  const Owners owners = solve(problem, options.method);
  for (size_t i = 0; i < owners.size(); ++i) placement.blocks[i].owner = owners[i];
  for (const auto& [bytes, work, state] : problem.loads(owners)) {
    placement.loads.push_back({bytes, work, state});
  }
  placement.bound = {problem.lower_bound(kBytes), problem.lower_bound(kWork),
                     problem.lower_bound(kState)};
  return placement;
}

std::vector<size_t> assign(const std::vector<uint64_t>& costs, size_t ranks, Method method) {
  std::vector<Costs> items(costs.size());
  for (size_t i = 0; i < costs.size(); ++i) items[i][kBytes] = costs[i];
  return solve({std::move(items), ranks}, method);
}

}  // namespace shoestring::placement
