// Choosing among a Publisher's packets, for a receiver that is behind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// In a *route*, each of these starts where the one before ends. The first may be a full
// copy.
using Packets = std::span<const ByteSpan>;

// A packet that can be had, by the fingerprints that it leads from and to.
struct Hop {
  std::optional<uint64_t> base;  // none for a full copy
  uint64_t result = 0;
  uint64_t nbytes = 0;
  bool is_at_hand = false;  // and so need not be fetched
};

// The indices of the hops from `held` to `goal`, or nothing if none lead there. It is the route of
// the fewest bytes, unless that has several hops and would take 1.5 times as long as a full copy on
// a link of this speed. Then it is the quickest, if that is much quicker. A speed of 0 stands for a
// very slow link.
std::optional<std::vector<size_t>> choose_route(std::span<const Hop> hops,
                                                std::optional<uint64_t> held, uint64_t goal,
                                                double bytes_per_second = 0);

// Whether a route that starts with a full copy takes over 1.5 times the bytes or the time of that
// copy alone. The speed is as above.
bool outweighs_full_copy(std::span<const Hop> route, double bytes_per_second = 0);

}  // namespace shoestring
