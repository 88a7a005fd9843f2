// A matrix of quantized levels, as the three forms of a tile take it.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/memory.h"
#include "codecs/tiling.h"
#include "kernels/quantize.h"

namespace shoestring {

// From kTopLevel on, float32 cannot count steps. Such a value travels verbatim beside the grid,
// which only marks its place and decodes there as this, of either sign.
inline constexpr float kVerbatimMark = FLT_MAX;

inline float steps_of(int32_t level, bool negative, Centroids centroids) {
  return centroids.place(level == kTopLevel ? kVerbatimMark : static_cast<float>(level), negative);
}

class Grid {
 public:
  explicit Grid(const Tile& tile);

  // Quantizes the next run. Returns whether any of it is verbatim.
  bool fill(const Run& run, Differences steps);

  size_t nonzeros() const { return nonzeros_; }
  // At least the highest level, and exact if that is 1.
  int32_t level_bound() const;
  Centroids centroids() const;

  Tile tile;
  Buffer<uint8_t> tokens;
  std::vector<int32_t> large;  // the levels of the large tokens, in order
  std::vector<uint32_t> row_sums;
  std::vector<uint32_t> column_sums;

 private:
  size_t nonzeros_ = 0;
  uint64_t levels_ = 0;
  int32_t highest_large_ = 0;
  Excess excess_;
};

}  // namespace shoestring
