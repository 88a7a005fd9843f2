#include "collective/magnitudes.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "collective/gauge.h"

namespace shoestring {
namespace {

template <class Measure>
Magnitudes measure_pieces(const Bucket& bucket, std::span<const float> values,
                          const Measure& measure) {
  Magnitudes magnitudes;
  for (const Share& share : bucket.shares) {
    std::vector<double>& own = magnitudes.emplace_back();
    for (const Piece& piece : share.pieces)
      own.push_back(measure(values.subspan(piece.offset, piece.count)));
  }
  return magnitudes;
}

// A root mean square in which each run of values counts by its own energy. So the idle rows of an
// embedding do not make it look small.
double active_size(std::span<const float> values) {
  constexpr size_t kRun = 256;
  double energy = 0;
  double weighted = 0;
  for (size_t first = 0; first < values.size(); first += kRun) {
    const std::span run = values.subspan(first, std::min(kRun, values.size() - first));
    const double own = energy_of(run);
    energy += own;
    weighted += own * own / static_cast<double>(run.size());
  }
  return energy > 0 ? std::sqrt(weighted / energy) : 0;
}

// The size that a tenth of the values which have moved are above.
double usual_size(const Share& share, std::span<const double> sizes) {
  std::vector<std::pair<double, size_t>> counts;
  size_t values = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 0) values += counts.emplace_back(sizes[i], share.pieces[i].count).second;
  }
  std::ranges::sort(counts, std::greater());
  size_t above = 0;
  for (const auto& [size, count] : counts) {
    above += count;
    if (10 * above >= values) return size;
  }
  return 0;
}

}  // namespace

bool is_drifting(const Piece& piece, std::span<const float> moves) {
  constexpr uint64_t kLeastSide = 32;
  constexpr double kLeastShare = 0.3;  // of the energy, that the mean row has
  if (piece.shape.size() != 2 || std::ranges::min(piece.shape) < kLeastSide) return false;
  const std::span own = moves.subspan(piece.offset, piece.count);
  std::vector<float> sums(piece.shape[1]);
  for (size_t first = 0; first < own.size(); first += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += own[first + i];
  }
  return energy_of(sums) > kLeastShare * static_cast<double>(piece.shape[0]) * energy_of(own);
}

Magnitudes measure_gradients(const Bucket& bucket, std::span<const float> gradients) {
  return measure_pieces(bucket, gradients, [](std::span<const float> own) {
    return std::sqrt(energy_of(own) / static_cast<double>(own.size()));
  });
}

// One threshold for all values trains best, so most pieces get the same magnitude. But a tensor
// with a lower learning rate would never reach that threshold, and one with a higher would take all
// the bytes.
Magnitudes measure_moves(const Bucket& bucket, std::span<const float> moves) {
  constexpr double kSmallest = 0.65;  // that counts as it is, beside the usual size
  constexpr double kLargest = 4;
  Magnitudes magnitudes = measure_pieces(bucket, moves, active_size);
  for (size_t i = 0; i < magnitudes.size(); ++i) {
    const double usual = usual_size(bucket.shares[i], magnitudes[i]);
    for (double& own : magnitudes[i]) {
      if (own > 0) own /= std::clamp(own, kSmallest * usual, kLargest * usual);
    }
  }
  return magnitudes;
}

}  // namespace shoestring
