// The inner loop of the planner of recomputation.
#pragma once

#include <array>
#include <cstddef>

namespace shoestring {

using Lanes = std::array<float, 16>;
using LaneGroup = std::array<Lanes, 4>;

// Lowers least[k][lane] to left[i][lane] + right[i][k][lane], for each i below `count`.
void min_plus(const Lanes* left, const LaneGroup* right, size_t count, LaneGroup& least);

namespace scalar {
void min_plus(const Lanes* left, const LaneGroup* right, size_t count, LaneGroup& least);
}  // namespace scalar

}  // namespace shoestring
