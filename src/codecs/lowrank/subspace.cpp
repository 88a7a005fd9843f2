#include "codecs/lowrank/subspace.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "codecs/lowrank/differences.h"
#include "codecs/lowrank/linear_algebra.h"

namespace shoestring {
namespace {

// Whether the columns of a sketch are more alike, by three standard deviations, than they would be
// with the same magnitudes and random signs.
bool has_structure(const Matrix& sketch, const Matrix& gram) {
  double by_chance = 0;
  for (size_t row = 0; row < sketch.rows(); ++row) {
    double before = 0;
    for (const double value : std::span(sketch[row], sketch.columns())) {
      by_chance += before * value * value;
      before += value * value;
    }
  }
  double found = 0;
  size_t used = 0;
  for (size_t i = 0; i < gram.rows(); ++i) {
    used += gram[i][i] > 0 ? 1U : 0U;
    for (const double dot : std::span(gram[i], i)) found += dot * dot;
  }
  return found > by_chance * (1 + (3 * 2 / static_cast<double>(used)));
}

void orthonormalise(Matrix& tall) { transform(tall, whitener_of(gram_of(tall))); }

Matrix with_all_rows(Matrix live, const std::vector<size_t>& live_rows, size_t rows) {
  if (live_rows.size() == rows) return live;
  Matrix all(rows, live.columns());
  for (size_t i = 0; i < live.rows(); ++i) std::copy_n(live[i], live.stride(), all[live_rows[i]]);
  return all;
}

}  // namespace

std::unique_ptr<const Subspace> find_subspace(const Update& update, const Tiling& tiling,
                                              double peak, size_t size, int threads) {
  Subspace found;
  found.exponent = std::ilogb(peak);
  DifferenceMatrix matrix(update, tiling, std::ldexp(1.0, found.exponent), threads);
  Matrix right = matrix.sketch(size);
  found.energy = matrix.energy();
  // A few rows among many have met at random, and may have left some of the sums empty.
  if (const size_t live = matrix.live_rows().size(); live < std::min(tiling.rows(), 4 * size)) {
    if (live < 2) return nullptr;
    right = matrix.sketch(std::min(size, round_up(live, kPanel)));
  }
  Matrix gram = gram_of(right);
  if (!has_structure(right, gram)) return nullptr;

  // A sketch that holds every row has nothing to gain from further rounds.
  const bool is_settled = update.prefers_speed || matrix.live_rows().size() <= size;
  Matrix left;
  for (int rounds = is_settled ? 1 : 2; rounds > 0; --rounds) {
    transform(right, whitener_of(gram));
    left = matrix.times(std::exchange(right, {}));
    orthonormalise(left);
    right = matrix.transposed_times(left);
    gram = gram_of(right);
  }

  Eigenpairs pairs = eigenpairs_of(gram);
  transform(left, pairs.vectors);
  const size_t most = std::min(matrix.live_rows().size(), tiling.columns());
  for (size_t k = 0; k < pairs.values.size(); ++k) {
    // Anything weaker is the rounding of the first component.
    const bool is_real = k < most && pairs.values[k] > pairs.values[0] * 0x1p-22;
    if (is_real) found.strengths.push_back(std::sqrt(pairs.values[k]));
    const auto scale = static_cast<float>(is_real ? 1 / found.strengths[k] : 0);
    for (size_t i = 0; i < pairs.vectors.rows(); ++i) pairs.vectors[i][k] *= scale;
  }
  if (found.strengths.empty()) return nullptr;
  transform(right, pairs.vectors);
  found.vectors = {with_all_rows(std::move(left), matrix.live_rows(), tiling.rows()),
                   std::move(right)};
  return std::make_unique<const Subspace>(std::move(found));
}

}  // namespace shoestring
