// Tables for compressing and expanding vectors. Highway 1.0 cannot expand, and gcc rebuilds its
// table for compressing on every call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoestring {

// Lane orders, by mask. `collect` moves the masked lanes to the front, and `deal` moves them back.
struct Shuffles {
  alignas(32) std::array<std::array<int32_t, 8>, 256> collect{};
  alignas(32) std::array<std::array<int32_t, 8>, 256> deal{};
};

inline constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (size_t mask = 0; mask < 256; ++mask) {
    for (size_t lane = 0, next = 0; lane < 8; ++lane) {
      if (((mask >> lane) & 1) == 0) continue;
      shuffles.collect[mask][next] = static_cast<int32_t>(lane);
      shuffles.deal[mask][lane] = static_cast<int32_t>(next++);
    }
  }
  return shuffles;
}();

}  // namespace shoestring
