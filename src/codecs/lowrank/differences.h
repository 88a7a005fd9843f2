// An update's differences as a matrix, which is read anew for each product rather than stored.
#pragma once

#include <cstddef>
#include <vector>

#include "codecs/lowrank/matrix.h"
#include "codecs/tiling.h"
#include "codecs/update.h"

namespace shoestring {

class DifferenceMatrix {
 public:
  // Differences are counted in `unit`, a power of two near the largest of them.
  DifferenceMatrix(const Update& update, const Tiling& tiling, double unit, int threads);

  // Rows of zeros are left out once `sketch` has found them. These are the others, in order.
  const std::vector<size_t>& live_rows() const { return live_rows_; }
  // The sum of all squares, known after `sketch`.
  double energy() const { return energy_; }

  // Adds each row, with a random sign, to one of `size` sums, which are the columns of the result.
  // That is a random projection for the price of reading.
  Matrix sketch(size_t size);

  // These have a row of `out` or `factor` for each live row.
  Matrix times(const Matrix& factor) const;
  Matrix transposed_times(const Matrix& factor) const;

 private:
  class Reader;

  const Update& update_;
  const Tiling& tiling_;
  double unit_;
  int threads_;
  std::vector<size_t> live_rows_;
  double energy_ = 0;
};

}  // namespace shoestring
