#include "shoestring/route.h"

#include <algorithm>
#include <functional>
#include <map>
#include <queue>

namespace shoestring {
namespace {

constexpr double kMostOverFullCopy = 1.5;
constexpr double kUnnoticedSeconds = 0.1;
constexpr double kLeastGain = 1.3;

// One core's time, as a worker's `fetch` and its taking of the update were measured to need. A
// patch costs a pass over the model and some work for each change, or at most a dense decoding.
constexpr double kSecondsForAFullByte = 1.5e-9;
constexpr double kSecondsForAPass = 0.22e-9;  // for each byte of a full copy, as is the next
constexpr double kSecondsForADensePatch = 2.0e-9;
constexpr double kSecondsForAPatchByte = 40e-9;

struct Clock {
  double seconds(const Hop& hop) const {
    const auto nbytes = static_cast<double>(hop.nbytes);
    const double fetching = hop.is_at_hand ? 0 : nbytes / bytes_per_second;
    if (!hop.base) return fetching + (kSecondsForAFullByte * nbytes);
    return fetching + std::min((kSecondsForAPass * full_bytes) + (kSecondsForAPatchByte * nbytes),
                               kSecondsForADensePatch * full_bytes);
  }

  bool is_too_long(double taken) const {
    const double full = seconds({{}, 0, static_cast<uint64_t>(full_bytes)});
    return taken > std::max(kMostOverFullCopy * full, full + kUnnoticedSeconds);
  }

  double full_bytes;
  double bytes_per_second;
};

// Dijkstra's search. A full copy is a hop from wherever the receiver is.
std::optional<std::vector<size_t>> find_cheapest(std::span<const Hop> hops,
                                                 std::optional<uint64_t> held, uint64_t goal,
                                                 const std::function<double(const Hop&)>& cost_of) {
  std::multimap<std::optional<uint64_t>, size_t> leaving;
  for (size_t i = 0; i < hops.size(); ++i) leaving.emplace(hops[i].base, i);
  using Reached = std::pair<double, size_t>;
  std::priority_queue<Reached, std::vector<Reached>, std::greater<>> frontier;
  const auto leave = [&](std::optional<uint64_t> place, double cost) {
    for (auto [hop, end] = leaving.equal_range(place); hop != end; ++hop)
      frontier.emplace(cost + cost_of(hops[hop->second]), hop->second);
  };
  leave(std::nullopt, 0);
  if (held) leave(held, 0);

  std::map<uint64_t, size_t> arrivals;
  while (held != goal && !arrivals.contains(goal)) {
    if (frontier.empty()) return std::nullopt;
    const auto [cost, hop] = frontier.top();
    frontier.pop();
    const uint64_t place = hops[hop].result;
    if (place != held && arrivals.emplace(place, hop).second) leave(place, cost);
  }
  std::vector<size_t> route;
  for (std::optional<uint64_t> place = goal; place && place != held;
       place = hops[route.back()].base)
    route.push_back(arrivals.at(*place));
  std::ranges::reverse(route);
  return route;
}

}  // namespace

std::optional<std::vector<size_t>> choose_route(std::span<const Hop> hops,
                                                std::optional<uint64_t> held, uint64_t goal,
                                                double bytes_per_second) {
  auto smallest = find_cheapest(hops, held, goal, [](const Hop& hop) {
    return hop.is_at_hand ? 1 : static_cast<double>(hop.nbytes);
  });
  if (!smallest || smallest->size() < 2 || !(bytes_per_second > 0)) return smallest;
  Clock clock{0, bytes_per_second};
  for (const Hop& hop : hops) {
    if (!hop.base) clock.full_bytes = std::max(clock.full_bytes, static_cast<double>(hop.nbytes));
  }
  const auto seconds_of = [&](const std::vector<size_t>& route) {
    double seconds = 0;
    for (const size_t i : route) seconds += clock.seconds(hops[i]);
    return seconds;
  };
  auto quickest =
      find_cheapest(hops, held, goal, [&](const Hop& hop) { return clock.seconds(hop); });
  const bool is_worth_its_bytes = quickest && clock.is_too_long(seconds_of(*smallest)) &&
                                  seconds_of(*smallest) > kLeastGain * seconds_of(*quickest);
  return is_worth_its_bytes ? quickest : smallest;
}

bool outweighs_full_copy(std::span<const Hop> route, double bytes_per_second) {
  if (route.empty()) return false;
  const Clock clock{static_cast<double>(route[0].nbytes), bytes_per_second};
  double nbytes = 0;
  for (const Hop& hop : route) nbytes += static_cast<double>(hop.nbytes);
  if (nbytes > kMostOverFullCopy * clock.full_bytes) return true;
  if (!(bytes_per_second > 0)) return false;
  double seconds = 0;
  for (const Hop& hop : route) seconds += clock.seconds(hop);
  return clock.is_too_long(seconds);
}

}  // namespace shoestring
