// Cutting a tensor into tiles, which are coded independently of each other.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/values.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Values that follow each other in both the tile and the tensor: whole rows, at most kBlock values.
struct Run {
  size_t offset;    // of the first, in the tile
  size_t position;  // of the first, in the tensor
  size_t count;
};

// A rectangle of the tensor seen as a matrix. Its last row may be short.
struct Tile {
  static constexpr size_t kMaxValues = size_t{1} << 20;

  size_t first;   // position of the first value in the tensor
  size_t stride;  // from one row's position to the next
  size_t width;   // at most kBlock
  size_t count;

  size_t rows() const { return (count + width - 1) / width; }
  size_t first_row() const { return first / stride; }
  size_t first_column() const { return first % stride; }
  size_t position(size_t row, size_t column) const { return first + (row * stride) + column; }
  size_t offset(size_t position) const {
    return ((position - first) / stride * width) + ((position - first) % stride);
  }

  // The same values, were they a tensor of their own.
  Tile detached() const { return {0, width, width, count}; }

  // Rows that lie apart are too short for the CPU to see what comes next.
  void prefetch_after(const Run& run, const Values& values) const {
    if (run.offset + (2 * run.count) > count) return;
    values.prefetch(run.position + (stride == width ? run.count : stride), run.count);
  }

  template <class Visit>
  void for_each_run(const Visit& visit) const {
    const size_t rows_at_once = stride == width ? kBlock / width : 1;
    for (size_t row = 0; row * width < count; row += rows_at_once) {
      const size_t offset = row * width;
      visit(Run{offset, position(row, 0), std::min(rows_at_once * width, count - offset)});
    }
  }
};

// Tells where a tile's offsets lie, with no division.
class Cells {
 public:
  explicit Cells(const Tile& tile) : tile_(tile), inverse_((kOne / tile.width) + 1) {}

  size_t row(size_t offset) const { return offset * inverse_ / kOne; }
  size_t column(size_t offset) const { return offset - (row(offset) * tile_.width); }
  size_t position(size_t offset) const {
    return tile_.first + offset + (row(offset) * (tile_.stride - tile_.width));
  }

 private:
  static constexpr uint64_t kOne = uint64_t{1} << 40;

  Tile tile_;
  uint64_t inverse_;
};

class Tiling {
 public:
  Tiling(DType dtype, const Shape& shape);

  size_t size() const { return bands_ * strips_; }
  size_t strips() const { return strips_; }  // the tiles that lie side by side, in one band of rows
  size_t values() const { return values_; }
  size_t columns() const { return columns_; }
  size_t rows() const { return (values_ + columns_ - 1) / columns_; }
  Tile operator[](size_t index) const;

 private:
  size_t values_;
  size_t columns_ = 1;
  size_t tile_rows_ = 1;
  size_t tile_width_ = 1;
  size_t bands_ = 0;
  size_t strips_ = 0;
};

}  // namespace shoestring
