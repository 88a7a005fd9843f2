// What packets with error feedback have carried lately, and what they have left.
#pragma once

#include <cstddef>
#include <vector>

namespace shoestring {

// Of one rank's own packets. Sizes are Euclidean, and all is 0 until there has been a packet.
struct Progress {
  double error = 0;     // what the last packets lack, over what they were offered
  double residual = 0;  // what recent ones lack, over the updates that were new in them
  // The number of rounds for which an update waits before it is sent, on average over recent ones.
  double lag = 0;
  // Tensors that have changed in recent rounds, but of whose change next to nothing was sent.
  std::vector<size_t> starved{};
};

}  // namespace shoestring
