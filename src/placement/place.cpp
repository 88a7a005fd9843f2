#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>

#include "base/bytes.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "placement/assign.h"
#include "placement/axis.h"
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

Costs costs_of(const Shape& shape, uint64_t copies, DType dtype) {
  const uint64_t count = Tensor{.shape = shape}.size();
  if (count > uint64_t{1} << 50) throw Unsupported("a block is beyond any memory");
  uint64_t work = 0;
  uint64_t values = copies * count;
  for (const uint64_t length : shape) {
    work += length * length * length;
    values += 2 * length * length;
  }
  return {round_up(count * element_bytes(dtype), kSlotAlignment), work,
          values * element_bytes(dtype)};
}

// Fills in all but the owners and the loads.
Problem cut_all(const std::vector<Parameter>& parameters, size_t ranks, const PlaceOptions& options,
                Placement& placement) {
  placement.limit = options.blocking.limit;
  std::vector<Costs> costs;
  for (size_t i = 0; i < parameters.size(); ++i) {
    placement.merged.push_back(merge_axes(parameters[i].shape, options.blocking));
    for (Block& block : cut(placement.merged.back(), options.blocking)) {
      costs.push_back(costs_of(block.shape, parameters[i].copies, options.dtype));
      placement.blocks.push_back({std::move(block), i, 0});
    }
    check_block_count(costs.size());
  }
  return {std::move(costs), ranks, options.budget.value_or(UINT64_MAX)};
}

struct Estimate {
  double blocks = 0;
  double state = 0;  // a lower bound on the largest rank's
};

// Takes no time by the number of blocks.
Estimate estimate(const std::vector<Parameter>& parameters, size_t ranks,
                  const PlaceOptions& options) {
  poll_interrupt();
  Estimate result;
  double values = 0;
  for (const auto& [shape, copies] : parameters) {
    Shape first = merge_axes(shape, options.blocking);
    if (first[0] == 0) continue;
    values += static_cast<double>(copies) * static_cast<double>(Tensor{.shape = first}.size());
    double blocks = 1;
    double mean_squares = 0;
    for (uint64_t& length : first) {
      const Axis axis(length, options.blocking);
      blocks *= static_cast<double>(axis.pieces());
      mean_squares += axis.sum_of_squares() / static_cast<double>(axis.pieces());
      length = axis.start(1);
    }
    values += 2 * blocks * mean_squares;
    result.blocks += blocks;
    const uint64_t largest = costs_of(first, copies, options.dtype)[kState];
    result.state = std::max(result.state, static_cast<double>(largest));
  }
  const double total = values * static_cast<double>(element_bytes(options.dtype));
  result.state = std::max(result.state, total / static_cast<double>(ranks) * (1 - 1e-12));
  return result;
}

// State does not fall steadily with the limit, as slivers come and go, so each is tried.
uint64_t largest_limit(const std::vector<Parameter>& parameters, size_t ranks, PlaceOptions options,
                       uint64_t budget) {
  const auto state_at = [&](uint64_t limit) {
    poll_interrupt();
    options.blocking.limit = limit;
    Placement unused;
    const Problem problem = cut_all(parameters, ranks, options, unused);
    const Owners owners = greedy(problem, options.method == Method::kGreedy ? kBytes : kState);
    uint64_t state = 0;
    for (const Costs& load : problem.loads(owners)) state = std::max(state, load[kState]);
    return state;
  };
  const uint64_t first = options.blocking.limit;
  std::vector<std::pair<double, uint64_t>> bounds;
  for (uint64_t limit = first; limit >= std::min(first, kLeastLimit); --limit) {
    options.blocking.limit = limit;
    const auto [blocks, bound] = estimate(parameters, ranks, options);
    if (blocks > kMaxBlocks && limit < first) break;
    if (bound <= static_cast<double>(budget) && state_at(limit) <= budget) return limit;
    bounds.emplace_back(std::ceil(bound), limit);
  }

  // Among equal bounds the largest limit comes first, as it has the fewest blocks.
  std::ranges::stable_sort(bounds, {}, [](const auto& pair) { return pair.first; });
  uint64_t least = UINT64_MAX;
  for (const auto& [bound, limit] : bounds) {
    if (bound < static_cast<double>(least)) least = std::min(least, state_at(limit));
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
  PlaceOptions chosen = options;
  if (options.budget) {
    chosen.blocking.limit = largest_limit(parameters, ranks, options, *options.budget);
  }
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
