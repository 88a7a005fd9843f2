#include "codecs/tiling.h"

#include "base/bytes.h"

namespace shoestring {
namespace {

// Row statistics follow the local scale of a flat tensor in stretches of this length.
constexpr size_t kFlatColumns = 256;
// Shorter rows are joined: they would not fill vectors or pay for their statistics.
constexpr size_t kMinColumns = 64;

// The first axis counts the rows, unless a later cut gives a far squarer matrix, as it does for a
// stack of a few matrices.
size_t choose_columns(const Shape& shape, size_t values) {
  size_t columns = 1;
  size_t short_side = 0;
  size_t rows = 1;
  for (const uint64_t length : shape) {
    rows *= length;
    const size_t side = std::min(rows, values / rows);
    if (rows == 1 || side <= 4 * short_side) continue;
    columns = values / rows;
    short_side = side;
  }
  return columns;
}

}  // namespace

Tiling::Tiling(DType dtype, const Shape& shape) : values_(count_values(dtype, shape)) {
  if (values_ == 0) return;
  columns_ = choose_columns(shape, values_);
  if (columns_ == 1) columns_ = kFlatColumns;
  columns_ = std::min(columns_ * divide_up(kMinColumns, columns_), values_);

  // Tiles are as even as they can be, so that threads finish together.
  tile_width_ = divide_up(columns_, divide_up(columns_, kBlock));
  strips_ = divide_up(columns_, tile_width_);
  tile_rows_ = divide_up(rows(), divide_up(rows(), Tile::kMaxValues / tile_width_));
  bands_ = divide_up(rows(), tile_rows_);
}

Tile Tiling::operator[](size_t index) const {
  const size_t band_first = (index / strips_) * tile_rows_ * columns_;
  const size_t band_count = std::min(tile_rows_ * columns_, values_ - band_first);
  if (strips_ == 1) return {band_first, columns_, columns_, band_count};

  const size_t column = (index % strips_) * tile_width_;
  const size_t width = std::min(tile_width_, columns_ - column);
  return {band_first + column, columns_, width, (band_count / columns_) * width};
}

}  // namespace shoestring
