#include "codecs/lowrank/differences.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "base/parallel.h"
#include "codecs/arithmetic.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

// A block of the matrix, and the parts of both factors that it meets, stay in the second cache.
// Threads take whole bands or whole strips, so that sums do not depend on their number.
constexpr size_t kBandRows = 48;
constexpr size_t kStripColumns = 1020;
// The part of a factor that all of a band is multiplied with stays in the first.
constexpr size_t kDepth = 64;

// The finaliser of SplitMix64.
uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace

// Reads blocks of live rows.
class DifferenceMatrix::Reader {
 public:
  explicit Reader(const DifferenceMatrix& matrix) : matrix_(matrix), reader_(matrix.update_) {}

  // Where the tensor ends within its last row, there are fewer than `width`.
  std::pair<Differences, size_t> row(size_t live_row, size_t column, size_t width) {
    const size_t position = (matrix_.live_rows_[live_row] * matrix_.tiling_.columns()) + column;
    const size_t count = std::min(width, matrix_.tiling_.values() - position);
    reader_.read({0, position, count});
    return {in_steps(matrix_.update_.reference.dtype, reader_.goal, reader_.base, matrix_.unit_,
                     count, goal_scratch_, base_scratch_),
            count};
  }

  Strided block(size_t live_row, size_t height, size_t column, size_t width) {
    // An odd number of cache lines, so that rows do not compete for the same ones.
    const size_t stride = round_up(width, 2 * kPanel) + kPanel;
    block_.resize(kBandRows * stride);
    for (size_t i = 0; i < height; ++i) {
      const auto [differences, count] = row(live_row + i, column, width);
      float* out = &block_[i * stride];
      write_differences(differences, count, out);
      std::fill(out + count, out + width, 0.0F);
    }
    return {block_.data(), stride, 1};
  }

 private:
  const DifferenceMatrix& matrix_;
  UpdateReader reader_;
  Block goal_scratch_;
  Block base_scratch_;
  AlignedVector<float> block_;
};

DifferenceMatrix::DifferenceMatrix(const Update& update, const Tiling& tiling, double unit,
                                   int threads)
    : update_(update),
      tiling_(tiling),
      unit_(unit),
      threads_(threads_for(tiling.values(), threads)),
      live_rows_(tiling.rows()) {
  std::iota(live_rows_.begin(), live_rows_.end(), 0);
}

Matrix DifferenceMatrix::sketch(size_t size) {
  const size_t columns = tiling_.columns();
  Matrix out(columns, size);
  std::vector<double> energies(divide_up(columns, kStripColumns));
  std::vector<std::atomic<bool>> is_live(tiling_.rows());
  parallel_for(energies.size(), threads_, [&](size_t strip) {
    const size_t column = strip * kStripColumns;
    const size_t width = std::min(kStripColumns, columns - column);
    Matrix sums(size, width + kPanel);
    Reader reader(*this);
    for (size_t i = 0; i < live_rows_.size(); ++i) {
      auto [differences, count] = reader.row(i, column, width);
      if (scramble(~i) % 2 != 0) differences.scale = -differences.scale;
      // Neighbouring rows go to different sums.
      const float energy =
          add_differences(differences, count, sums[(i + (scramble(i / size) % size)) % size]);
      energies[strip] += energy;
      if (energy > 0) is_live[live_rows_[i]].store(true, std::memory_order_relaxed);
    }
    for (size_t j = 0; j < width; ++j) {
      for (size_t k = 0; k < size; ++k) out[column + j][k] = sums[k][j];
    }
  });
  energy_ = std::accumulate(energies.begin(), energies.end(), 0.0);
  std::erase_if(live_rows_, [&](size_t row) { return !is_live[row]; });
  return out;
}

Matrix DifferenceMatrix::times(const Matrix& factor) const {
  constexpr size_t kTaskRows = 4 * kBandRows;
  Matrix out(live_rows_.size(), factor.columns());
  parallel_for(divide_up(out.rows(), kTaskRows), threads_, [&](size_t task) {
    Reader reader(*this);
    const size_t end = std::min((task + 1) * kTaskRows, out.rows());
    for (size_t column = 0; column < factor.rows(); column += kStripColumns) {
      const size_t width = std::min(kStripColumns, factor.rows() - column);
      for (size_t row = task * kTaskRows; row < end; row += kBandRows) {
        const size_t height = std::min(kBandRows, end - row);
        const Strided block = reader.block(row, height, column, width);
        for (size_t done = 0; done < width; done += kDepth) {
          multiply_add(block.from(0, done), factor.view(column + done),
                       {height, std::min(kDepth, width - done), out.stride()}, out.from(row));
        }
      }
    }
  });
  return out;
}

Matrix DifferenceMatrix::transposed_times(const Matrix& factor) const {
  Matrix out(tiling_.columns(), factor.columns());
  parallel_for(divide_up(out.rows(), kStripColumns), threads_, [&](size_t strip) {
    Reader reader(*this);
    const size_t column = strip * kStripColumns;
    const size_t width = std::min(kStripColumns, out.rows() - column);
    for (size_t row = 0; row < factor.rows(); row += kBandRows) {
      const size_t height = std::min(kBandRows, factor.rows() - row);
      multiply_add(reader.block(row, height, column, width).transposed(), factor.view(row),
                   {width, height, out.stride()}, out.from(column));
    }
  });
  return out;
}

}  // namespace shoestring
