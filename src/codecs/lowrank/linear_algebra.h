// Factorizations of small Gram matrices. These are all that need Eigen.
#pragma once

#include <vector>

#include "codecs/lowrank/matrix.h"

namespace shoestring {

// The matrix that makes columns with this Gram matrix orthonormal. Directions that are lost in the
// rounding of the others come out short.
Matrix whitener_of(const Matrix& gram);

// The x that solves x * gram = right, with nothing in such lost directions.
Matrix solve(const Matrix& gram, const Matrix& right);

struct Eigenpairs {
  std::vector<double> values;  // descending
  Matrix vectors;              // in columns
};

Eigenpairs eigenpairs_of(const Matrix& gram);

}  // namespace shoestring
