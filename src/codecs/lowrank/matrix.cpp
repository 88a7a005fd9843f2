#include "codecs/lowrank/matrix.h"

#include <algorithm>

namespace shoestring {
namespace {

// Tall matrices are taken in bands that fit the fastest cache.
constexpr size_t kBandRows = 48;

}  // namespace

Matrix times(const Matrix& tall, const Matrix& small) {
  Matrix out(tall.rows(), small.columns());
  multiply_add(tall.strided(), small.view(), {tall.rows(), small.rows(), out.stride()},
               out.from(0));
  return out;
}

void transform(Matrix& tall, const Matrix& small) {
  Matrix band(kBandRows, tall.columns());
  for (size_t row = 0; row < tall.rows(); row += kBandRows) {
    const size_t rows = std::min(kBandRows, tall.rows() - row);
    std::copy_n(tall[row], rows * tall.stride(), band[0]);
    std::fill_n(tall[row], rows * tall.stride(), 0.0F);
    multiply_add(band.strided(), small.view(), {rows, small.rows(), tall.stride()}, tall.from(row));
  }
}

Matrix dot_columns(const Matrix& one, const Matrix& other) {
  Matrix out(one.columns(), other.columns());
  for (size_t row = 0; row < one.rows(); row += kBandRows) {
    multiply_add(one.strided(row).transposed(), other.view(row),
                 {out.rows(), std::min(kBandRows, one.rows() - row), out.stride()}, out.from(0));
  }
  return out;
}

Matrix gram_of(const Matrix& tall) {
  constexpr size_t kStair = 12;
  Matrix out(tall.columns(), tall.columns());
  for (size_t row = 0; row < tall.rows(); row += kBandRows) {
    const size_t inner = std::min(kBandRows, tall.rows() - row);
    for (size_t first = 0; first < out.rows(); first += kStair) {
      const size_t rows = std::min(kStair, out.rows() - first);
      multiply_add({tall[row] + first, 1, tall.stride()}, tall.view(row),
                   {rows, inner, round_up(first + rows, kPanel)}, out.from(first));
    }
  }
  for (size_t i = 0; i < out.rows(); ++i) {
    for (size_t j = 0; j < i; ++j) out[j][i] = out[i][j];
  }
  return out;
}

}  // namespace shoestring
