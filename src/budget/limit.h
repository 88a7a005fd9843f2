// Arithmetic on a limit in bytes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace shoestring {

// Rounded down, and never more than `bytes`.
inline uint64_t fraction_of(uint64_t bytes, double fraction) {
  return std::min(bytes, static_cast<uint64_t>(static_cast<double>(bytes) * fraction));
}

// Whether more is left over than a search would leave, so that the tensors have no use for more.
inline bool leaves_bytes_unused(uint64_t cost, uint64_t limit) {
  return cost + 32 < fraction_of(limit, 0.96);
}

}  // namespace shoestring
