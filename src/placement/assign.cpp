#include "placement/assign.h"

#include <limits>
#include <queue>
#include <string>
#include <utility>

#include "shoestring/error.h"

namespace shoestring::placement {
namespace {

constexpr size_t kMaxRanks = 1 << 16;

// Bytes and work decide a step's time, so state gives way to them by this much.
constexpr double kStateSlack = 1.2;

}  // namespace

Problem::Problem(std::vector<Costs> costs, size_t ranks, uint64_t most_state)
    : items_(std::move(costs)), ranks_(ranks), most_state_(most_state) {
  if (ranks < 1) throw Error("there must be at least one rank");
  if (ranks > kMaxRanks) throw Unsupported("the most ranks are " + std::to_string(kMaxRanks));
  for (const Cost cost : {kBytes, kWork, kState}) {
    double total = 0;
    for (const Costs& item : items_) total += static_cast<double>(item[cost]);
    if (total > 0x1p62) throw Unsupported("the costs add up to more than 2^62");
    const auto bound = static_cast<double>(lower_bound(cost));
    weights_[cost] = bound == 0 ? 0 : 1 / (bound * (cost == kState ? kStateSlack : 1));
  }
}

uint64_t Problem::lower_bound(Cost cost) const {
  std::vector<uint64_t> sums(items_.size() + 1);
  std::ranges::transform(items_, sums.begin(), [&](const Costs& item) { return item[cost]; });
  std::ranges::sort(sums, std::greater());
  std::exclusive_scan(sums.begin(), sums.end(), sums.begin(), uint64_t{0});
  uint64_t bound = (sums.back() + ranks_ - 1) / ranks_;
  // Among the r * ranks + 1 largest items, some rank has r + 1.
  for (size_t r = 0; r * ranks_ < items_.size(); ++r) {
    bound = std::max(bound, sums[(r * ranks_) + 1] - sums[(r * ranks_) - r]);
  }
  return bound;
}

std::vector<Costs> Problem::loads(const Owners& owners) const {
  std::vector<Costs> loads(ranks_);
  for (size_t i = 0; i < items_.size(); ++i) loads[owners[i]] = loads[owners[i]] + items_[i];
  return loads;
}

double Problem::worst(const Costs& load) const {
  if (!fits(load)) return std::numeric_limits<double>::infinity();
  double ratio = 0;
  for (size_t i = 0; i < load.size(); ++i) {
    ratio = std::max(ratio, static_cast<double>(load[i]) * weights_[i]);
  }
  return ratio;
}

double Problem::strain(const Costs& load) const {
  double sum = 0;
  for (size_t i = 0; i < load.size(); ++i) {
    double power = static_cast<double>(load[i]) * weights_[i];
    for (int squarings = 0; squarings < 4; ++squarings) power *= power;
    sum += power;
  }
  return sum;
}

double Problem::worst(const Owners& owners) const {
  double ratio = 0;
  for (const Costs& load : loads(owners)) ratio = std::max(ratio, worst(load));
  return ratio;
}

Owners greedy(const Problem& problem, Cost cost) {
  using Rank = std::pair<uint64_t, size_t>;
  std::priority_queue<Rank, std::vector<Rank>, std::greater<>> ranks;
  for (size_t rank = 0; rank < problem.ranks(); ++rank) ranks.emplace(0, rank);
  Owners owners(problem.items().size());
  for (const size_t i : problem.largest_first([&](const Costs& item) { return item[cost]; })) {
    const auto [load, rank] = ranks.top();
    ranks.pop();
    ranks.emplace(load + problem.items()[i][cost], rank);
    owners[i] = rank;
  }
  return owners;
}

}  // namespace shoestring::placement
