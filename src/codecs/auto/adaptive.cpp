#include "codecs/auto/adaptive.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

namespace shoestring {
namespace {

// A code for numbers below kTopLevel whose scale drifts. Their low bits, as many as the running
// mean suggests, go raw.
class RunningCode {
 public:
  void write(RangeEncoder& out, uint32_t value) {
    const int shift = raw_bits();
    out.number(model(), value >> shift);
    out.raw(value, shift);
    update(value);
  }

  uint32_t read(RangeDecoder& in) {
    const int shift = raw_bits();
    const uint64_t high = in.number(model(), (kTopLevel - 1) >> shift);
    const auto value = static_cast<uint32_t>((high << shift) | in.raw(shift));
    update(value);
    return value;
  }

 private:
  static constexpr int kFractionBits = 8;
  static constexpr uint32_t kWindow = 16;

  int mean_bits() const { return static_cast<int>(std::bit_width(static_cast<uint64_t>(mean_))); }
  int raw_bits() const { return std::max(mean_bits() - kFractionBits - 1, 0); }

  NumberModel& model() {
    const int bits = mean_bits();
    if (bits <= kFractionBits) return models_[static_cast<size_t>(std::max(bits - 5, 0))];
    return models_[4 + static_cast<size_t>((mean_ >> (bits - 2)) & 1)];
  }

  void update(uint32_t value) {
    int64_t goal = int64_t{value} << kFractionBits;
    if (seen_ > 0) goal = std::min(goal, 8 * (mean_ + (1 << kFractionBits)));  // Resist outliers.
    seen_ = std::min(seen_ + 1, kWindow);
    mean_ += (goal - mean_) >> (std::bit_width(seen_) - 1);
  }

  int64_t mean_ = 0;
  uint32_t seen_ = 0;
  std::array<NumberModel, 6> models_;
};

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
    const uint32_t gap = gaps.read(in);
    walk.advance(&gap, 1, &nonzeros.cells[i]);
    const auto level = static_cast<int32_t>(only_ones ? 1 : levels.read(in) + 1);
    const bool negative = signs.is_negative(
        nonzeros.cells[i], [&](BitModel& model, bool /*guess*/) { return in.bit(model); });
    nonzeros.steps[i] = steps_of(level, negative, centroids);
  }
  return nonzeros;
}

}  // namespace shoestring
