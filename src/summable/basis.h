// Orthonormal directions along one axis of a matrix, and the matrix's coefficients for them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/lowrank/matrix.h"

namespace shoestring {

// A row-major matrix, as a set of lines: its rows, or else its columns.
struct Lines {
  size_t rows = 1;
  size_t columns = 0;
  bool are_columns = false;

  size_t count() const { return are_columns ? columns : rows; }
  size_t length() const { return are_columns ? rows : columns; }
};

// Directions, end to end, each as long as a line.
class Basis {
 public:
  Basis() = default;
  explicit Basis(size_t length) : length_(length) {}

  size_t rank() const { return length_ == 0 ? 0 : values_.size() / length_; }
  std::span<const float> values() const { return values_; }

  // Adds what is new in each of these directions, until the rank is `limit`. The result changes
  // smoothly with them, so CPUs that round differently get almost the same.
  void extend(std::span<const float> directions, size_t limit);
  void extend_at_random(size_t limit, uint64_t seed);

  // For each direction, one coefficient for each line.
  std::vector<float> project(const float* matrix, const Lines& lines) const;
  // Adds the matrix that has these coefficients.
  void expand(std::span<const float> coefficients, const Lines& lines, float* matrix) const;

 private:
  size_t length_ = 0;
  std::vector<float> values_;
};

// The principal directions of some vectors of this length, the strongest first.
Basis principal_basis(std::span<const float> vectors, size_t length);

}  // namespace shoestring
