#include "codecs/auto/grid.h"

#include <algorithm>
#include <array>
#include <bit>

namespace shoestring {
namespace {

// The rounding falls by up to 1/32 across a tile, about kRounding. Equal values then cross a
// threshold one by one as the step changes, not all at once, so that any size can be met.
Rounding rounding_at(const Tile& tile, size_t offset) {
  const auto count = static_cast<int32_t>(tile.count);
  const int32_t fall = static_cast<int32_t>(Tile::kMaxValues) / count;
  const auto middle = std::bit_cast<int32_t>(kRounding);
  return {middle + (fall * ((count / 2) - static_cast<int32_t>(offset))), fall};
}

}  // namespace

Grid::Grid(const Tile& tile)
    : tile(tile), tokens(allocate<uint8_t>(tile.count)), column_sums(tile.width) {
  row_sums.reserve(tile.rows());
}

bool Grid::fill(const Run& run, Differences steps) {
  std::array<int32_t, kBlock> row_large;
  Rounding rounding = rounding_at(tile, run.offset);
  int32_t highest = 0;
  for (size_t done = 0; done < run.count; done += tile.width) {
    const size_t count = std::min(tile.width, run.count - done);
    uint8_t* row_tokens = &tokens[run.offset + done];
    const Tally tally = quantize(steps.after(done), count, rounding, row_tokens, column_sums.data(),
                                 row_large.data());
    rounding.start -= rounding.fall * static_cast<int32_t>(count);
    row_sums.push_back(static_cast<uint32_t>(tally.levels));
    levels_ += row_sums.back();
    nonzeros_ += static_cast<size_t>(tally.nonzeros);

    // Centroids are coarse, so after the first hundreds of values a sample of the rows will do.
    if (tally.nonzeros != 0 && (excess_.ones + excess_.others < 256 || row_sums.size() % 8 == 0)) {
      const Excess row = sum_excess(steps.after(done), row_tokens, count);
      excess_ = {excess_.ones + row.ones, excess_.of_ones + row.of_ones,
                 excess_.others + row.others, excess_.of_others + row.of_others};
    }
    if (tally.large != 0) {
      const auto levels = std::span(row_large).first(tally.large);
      large.insert(large.end(), levels.begin(), levels.end());
      for (const int32_t level : levels) highest = std::max(highest, level);
    }
  }
  highest_large_ = std::max(highest_large_, highest);
  return highest == kTopLevel;
}

int32_t Grid::level_bound() const {
  return levels_ == nonzeros_ ? 1 : std::max(highest_large_, kFirstLargeBucket - 1);
}

Centroids Grid::centroids() const {
  // Values that no sum covers lie evenly within their level.
  const auto mean = [](int32_t sum, int32_t count) {
    if (count == 0) return 0.5F - kRounding;
    return static_cast<float>(sum) / static_cast<float>(count) / Excess::kUnit;
  };
  return {mean(excess_.of_ones, excess_.ones), mean(excess_.of_others, excess_.others)};
}

}  // namespace shoestring
