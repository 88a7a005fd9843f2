#include "codecs/lowrank/linear_algebra.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <cfloat>

namespace shoestring {
namespace {

using Dense = Eigen::MatrixXf;
using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Eigen asks the CPU once, under a lock that a fork must not find taken.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it only reads CPUID.
[[maybe_unused]] const std::ptrdiff_t kCacheSize = Eigen::l1CacheSize();

Dense to_eigen(const Matrix& matrix) {
  const Eigen::Map<const RowMajor> padded(matrix[0], static_cast<Eigen::Index>(matrix.rows()),
                                          static_cast<Eigen::Index>(matrix.stride()));
  return padded.leftCols(static_cast<Eigen::Index>(matrix.columns()));
}

Matrix from_eigen(const Dense& dense) {
  Matrix matrix(static_cast<size_t>(dense.rows()), static_cast<size_t>(dense.cols()));
  Eigen::Map<RowMajor> padded(matrix[0], dense.rows(), static_cast<Eigen::Index>(matrix.stride()));
  padded.leftCols(dense.cols()) = dense;
  return matrix;
}

// A Gram matrix that was summed in floats may fall short of being positive, so its diagonal is
// raised by as little as it takes.
Eigen::LLT<Dense> cholesky_of(const Matrix& gram) {
  Dense shifted = to_eigen(gram);
  const Eigen::VectorXf diagonal = shifted.diagonal();
  const float floor = (diagonal.maxCoeff() * 0x1p-40F) + FLT_MIN;
  Eigen::LLT<Dense> cholesky;
  for (int octaves = -20; octaves < 16; octaves += 3) {
    shifted.diagonal() = (diagonal * (1 + std::ldexp(1.0F, octaves))).array() + floor;
    if (cholesky.compute(shifted).info() == Eigen::Success) break;
  }
  return cholesky;
}

}  // namespace

Matrix whitener_of(const Matrix& gram) {
  const auto size = static_cast<Eigen::Index>(gram.rows());
  return from_eigen(cholesky_of(gram).matrixU().solve(Dense::Identity(size, size)));
}

Matrix solve(const Matrix& gram, const Matrix& right) {
  return from_eigen(cholesky_of(gram).solve(to_eigen(right).transpose()).transpose());
}

Eigenpairs eigenpairs_of(const Matrix& gram) {
  const Eigen::SelfAdjointEigenSolver<Dense> solver(to_eigen(gram));
  const Eigen::VectorXf values = solver.eigenvalues().reverse();
  return {{values.begin(), values.end()}, from_eigen(solver.eigenvectors().rowwise().reverse())};
}

}  // namespace shoestring
