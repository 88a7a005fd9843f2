#include "summable/basis.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "codecs/lowrank/linear_algebra.h"

namespace shoestring {
namespace {

Matrix padded(Strided values, size_t rows, size_t columns) {
  Matrix matrix(rows, columns);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column)
      matrix[row][column] = *values.from(row, column).data;
  }
  return matrix;
}

Matrix with_columns(std::span<const float> vectors, size_t length) {
  return padded({vectors.data(), 1, length}, length, vectors.size() / length);
}

std::vector<float> columns_of(const Matrix& matrix, size_t count) {
  std::vector<float> values(matrix.rows() * count);
  for (size_t row = 0; row < matrix.rows(); ++row) {
    for (size_t column = 0; column < count; ++column)
      values[(column * matrix.rows()) + row] = matrix[row][column];
  }
  return values;
}

// Gives the length that the vector had.
double normalize(std::span<float> vector) {
  double energy = 0;
  for (const double value : vector) energy += value * value;
  const double norm = std::sqrt(energy);
  for (float& value : vector) value = norm > 0 ? static_cast<float>(value / norm) : 0;
  return norm;
}

}  // namespace

void Basis::extend(std::span<const float> directions, size_t limit) {
  constexpr double kLeastNew = 0.01;
  std::vector<float> next(length_);
  // Gives the length that is left. A second pass removes what rounding has left in the first.
  const auto take_out_known = [&] {
    for (size_t first = 0; first < values_.size(); first += length_) {
      const float* known = &values_[first];
      const float overlap = dot(next.data(), known, length_);
      for (size_t i = 0; i < length_; ++i) next[i] -= overlap * known[i];
    }
    return normalize(next);
  };
  for (size_t first = 0; first < directions.size() && rank() < limit; first += length_) {
    std::ranges::copy(directions.subspan(first, length_), next.begin());
    normalize(next);
    const double left = take_out_known();
    if (left > 0.7 || (left > kLeastNew && take_out_known() > kLeastNew))
      values_.insert(values_.end(), next.begin(), next.end());
  }
}

void Basis::extend_at_random(size_t limit, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> direction(length_);
  while (rank() < limit) {
    for (float& value : direction) value = static_cast<float>(static_cast<int32_t>(random()));
    extend(direction, limit);
  }
}

std::vector<float> Basis::project(const float* matrix, const Lines& lines) const {
  const Strided rows{matrix, lines.columns, 1};
  const Matrix directions = with_columns(values_, length_);
  Matrix coefficients(lines.count(), rank());
  multiply_add(lines.are_columns ? rows.transposed() : rows, directions.view(),
               {lines.count(), length_, directions.stride()}, coefficients.from(0));
  return columns_of(coefficients, rank());
}

void Basis::expand(std::span<const float> coefficients, const Lines& lines, float* matrix) const {
  const float* down = lines.are_columns ? values_.data() : coefficients.data();
  const float* across = lines.are_columns ? coefficients.data() : values_.data();
  const Matrix right = padded({across, lines.columns, 1}, rank(), lines.columns);
  Matrix product(lines.rows, lines.columns);
  multiply_add({down, 1, lines.rows}, right.view(), {lines.rows, rank(), right.stride()},
               product.from(0));
  for (size_t row = 0; row < lines.rows; ++row) {
    for (size_t column = 0; column < lines.columns; ++column) *matrix++ += product[row][column];
  }
}

Basis principal_basis(std::span<const float> vectors, size_t length) {
  Basis basis(length);
  std::vector<float> scaled(vectors.begin(), vectors.end());
  if (!std::isnormal(normalize(scaled))) return basis;
  const Matrix columns = with_columns(scaled, length);
  const Eigenpairs pairs = eigenpairs_of(gram_of(columns));
  const auto strong = static_cast<size_t>(std::ranges::count_if(
      pairs.values, [&](double value) { return value > 1e-6 * pairs.values.front(); }));
  basis.extend(columns_of(times(columns, pairs.vectors), strong), length);
  return basis;
}

}  // namespace shoestring
