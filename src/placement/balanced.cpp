#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "placement/assign.h"

#include "base/interrupt.h"

namespace shoestring::placement {
namespace {

constexpr size_t kMostExactItems = 10;

// Each item, the largest first, goes where it adds the least strain.
Owners least_strain_first(const Problem& problem) {
  Owners owners(problem.items().size());
  std::vector<Costs> loads(std::min(problem.ranks(), owners.size()));
  std::vector<double> strains(loads.size());
  for (const size_t i : problem.largest_first([&](const Costs& c) { return problem.strain(c); })) {
    poll_interrupt();
    const Costs& item = problem.items()[i];
    double least = std::numeric_limits<double>::infinity();
    for (size_t rank = 0; rank < loads.size(); ++rank) {
      const double more = problem.strain(loads[rank] + item) - strains[rank];
      if (more < least && problem.fits(loads[rank] + item)) {
        least = more;
        owners[i] = rank;
      }
    }
    loads[owners[i]] = loads[owners[i]] + item;
    strains[owners[i]] = problem.strain(loads[owners[i]]);
  }
  return owners;
}

// Moves and swaps items out of the most strained ranks. Equal items are tried once.
class Search {
 public:
  Search(const Problem& problem, Owners owners)
      : problem_(problem),
        owners_(std::move(owners)),
        loads_(problem.loads(owners_)),
        held_(problem.ranks(), Kinds{{Costs{}, {}}}),
        tries_left_(2'000'000 + (100 * std::ssize(owners_))) {
    for (size_t i = 0; i < owners_.size(); ++i) held_[owners_[i]][problem.items()[i]].push_back(i);
  }

  Owners run() {
    std::vector<size_t> ranks(problem_.ranks());
    std::iota(ranks.begin(), ranks.end(), 0);
    do {
      std::ranges::stable_sort(ranks, std::greater(),
                               [&](size_t rank) { return problem_.strain(loads_[rank]); });
    } while (std::ranges::any_of(ranks, [&](size_t rank) { return relieve(rank); }));
    return owners_;
  }

 private:
  // The items of each cost. That of zero stands for no item, which makes a swap a move.
  using Kinds = std::map<Costs, std::vector<size_t>>;

  struct Swap {
    size_t other;
    Costs given;
    Costs taken;
  };

  bool relieve(size_t rank) {
    poll_interrupt();
    std::optional<Swap> best;
    double best_gain = 1e-4 * problem_.strain(loads_[rank]);
    for (size_t other = 0; other < loads_.size() && tries_left_ > 0; ++other) {
      if (other == rank) continue;
      const double before = problem_.strain(loads_[rank]) + problem_.strain(loads_[other]);
      for (const auto& [given, ours] : held_[rank]) {
        tries_left_ -= std::ssize(held_[other]);
        if (tries_left_ <= 0) break;
        for (const auto& [taken, theirs] : held_[other]) {
          const Costs here = loads_[rank] + taken - given;
          const Costs there = loads_[other] + given - taken;
          const double gain = before - problem_.strain(here) - problem_.strain(there);
          if (gain > best_gain && problem_.fits(here) && problem_.fits(there)) {
            best_gain = gain;
            best = {other, given, taken};
          }
        }
      }
    }
    if (!best) return false;
    move(best->given, rank, best->other);
    move(best->taken, best->other, rank);
    return true;
  }

  void move(const Costs& kind, size_t from, size_t to) {
    if (kind == Costs{}) return;
    std::vector<size_t>& items = held_[from][kind];
    owners_[items.back()] = to;
    held_[to][kind].push_back(items.back());
    items.pop_back();
    if (items.empty()) held_[from].erase(kind);
    loads_[from] = loads_[from] - kind;
    loads_[to] = loads_[to] + kind;
  }

  const Problem& problem_;
  Owners owners_;
  std::vector<Costs> loads_;
  std::vector<Kinds> held_;
  int64_t tries_left_;  // which bounds the time, and unlike a clock is the same everywhere
};

}  // namespace

Owners balanced(const Problem& problem) {
  if (problem.items().size() <= kMostExactItems) return exact(problem);
  std::vector<Owners> found = {least_strain_first(problem)};
  for (const Cost cost : {kBytes, kWork, kState}) found.push_back(greedy(problem, cost));
  for (size_t i = 0, starts = found.size(); i < starts; ++i) {
    found.push_back(Search(problem, found[i]).run());
  }
  // Where one block sets the worst ratio of all, the strain still tells the rest apart.
  return *std::ranges::min_element(found, {}, [&](const Owners& owners) {
    double strain = 0;
    for (const Costs& load : problem.loads(owners)) strain += problem.strain(load);
    return std::pair(problem.worst(owners), strain);
  });
}

}  // namespace shoestring::placement
