#include "codecs/auto/adaptive.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "kernels/running_code.h"

namespace shoestring {
namespace {

constexpr int kNumberBits = std::bit_width(uint32_t{kTopLevel} - 1);

// Updates are close to an outer product, so a sign is often its row's sign times its column's.
// Both are guessed from the signs so far, and the code says whether their product was right.
class SignCode {
 public:
  explicit SignCode(const Tile& tile) : rows_(tile.rows()), columns_(tile.width) {}

  // `differs(model, guess)` codes whether the sign differs from the guess, and returns that.
  template <class Differs>
  bool is_negative(Cell cell, const Differs& differs) {
    const auto [row, column] = cell;
    const int row_votes = rows_[row];
    const int column_votes = columns_[column];
    const bool guess = (row_votes < 0) != (column_votes < 0);
    const bool wrong = differs(models_[certainty(row_votes)][certainty(column_votes)], guess);
    rows_[row] = vote(row_votes, wrong);
    columns_[column] = vote(column_votes, wrong);
    return guess != wrong;
  }

 private:
  static size_t certainty(int votes) { return static_cast<size_t>(std::min(std::abs(votes), 2)); }

  static int16_t vote(int votes, bool wrong) {
    return static_cast<int16_t>(std::clamp(votes + ((votes < 0) != wrong ? -1 : 1), -15, 15));
  }

  std::vector<int16_t> rows_;
  std::vector<int16_t> columns_;
  std::array<std::array<BitModel, 3>, 3> models_{};
};

}  // namespace

void write_adaptive(RangeEncoder& out, const Grid& grid, const Contexts& contexts) {
  out.number(grid.nonzeros() - 1);
  const bool only_ones = grid.level_bound() == 1;
  out.raw(only_ones ? 1 : 0, 1);

  Walk walk(grid.tile, contexts);
  const Stops stops = walk.find_stops(grid);
  const auto cells = allocate<Cell>(grid.nonzeros());
  walk.advance(stops.gaps.get(), grid.nonzeros(), cells.get());
  RunningCode gaps;
  RunningCode levels;
  SignCode signs(grid.tile);
  for (size_t i = 0; i < grid.nonzeros(); ++i) {
    const int32_t level = stops.levels[i];
    gaps.write(out, stops.gaps[i]);
    if (!only_ones) levels.write(out, static_cast<uint32_t>(std::abs(level) - 1));
    signs.is_negative(cells[i], [&](BitModel& model, bool guess) {
      const bool wrong = guess != (level < 0);
      out.bit(model, wrong);
      return wrong;
    });
  }
}

Nonzeros read_adaptive(RangeDecoder& in, const Tile& tile, const Contexts& contexts,
                       Centroids centroids) {
  Nonzeros nonzeros(in.number(tile.count - 1) + 1);
  const bool only_ones = in.raw(1) != 0;

  Walk walk(tile, contexts);
  RunningCode gaps;
  RunningCode levels;
  SignCode signs(tile);
  for (size_t i = 0; i < nonzeros.count; ++i) {
    const auto gap = static_cast<uint32_t>(gaps.read(in, kNumberBits));
    walk.advance(&gap, 1, &nonzeros.cells[i]);
    const auto level = static_cast<int32_t>(only_ones ? 1 : levels.read(in, kNumberBits) + 1);
    const bool negative = signs.is_negative(
        nonzeros.cells[i], [&](BitModel& model, bool /*guess*/) { return in.bit(model); });
    nonzeros.steps[i] = steps_of(level, negative, centroids);
  }
  return nonzeros;
}

}  // namespace shoestring
