#include "budget/max_ranks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "budget/distortion.h"
#include "kernels/product.h"

namespace shoestring {
namespace {

// Zero unless the tensor is a matrix.
size_t lines_in(const TensorJob& job) {
  const Tiling& tiling = job.tiling;
  const bool is_matrix = job.entry.tensor.shape.size() >= 2 && tiling.rows() >= 2;
  return is_matrix ? tiling.rows() + tiling.columns() : 0;
}

size_t wanted_max_rank(const TensorJob& job, double affordable) {
  const Tiling& tiling = job.tiling;
  const auto rank = static_cast<size_t>(std::clamp(affordable, 32.0, 160.0));
  if (!job.update.prefers_speed) return std::min({rank, tiling.rows(), tiling.columns()});
  // Beyond this, working on the factors would take longer than the passes over the tensor.
  const size_t cheap = (tiling.values() / lines_in(job) / 4) + 1;
  return std::min({rank, cheap, size_t{96}});
}

}  // namespace

std::vector<size_t> choose_max_ranks(Jobs jobs, uint64_t limit) {
  const double peak = peak_of(jobs);
  double lines = 0;
  std::vector<size_t> matrices;
  std::vector<double> energy_per_line(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto own = static_cast<double>(lines_in(*jobs[i]));
    if (own == 0) continue;
    lines += own;
    matrices.push_back(i);
    for (const Forecast& tile : jobs[i]->survey.forecasts)
      energy_per_line[i] += tile.error(HUGE_VAL, peak * jobs[i]->weighting.scale) / own;
  }
  // A value of a factor takes two or three bits, and some tensors want far more than their share.
  const double affordable =
      (jobs[0]->update.prefers_speed ? 8 : 24) * static_cast<double>(limit) / lines;

  // Subspaces are all kept at once, and the one being coded takes four times its size again. Where
  // room runs short, as it does for very narrow matrices, those with the most to gain come first.
  const size_t floats = std::max<size_t>(values_in(jobs), 6 << 20);
  size_t room = floats / 3;
  std::ranges::stable_sort(matrices, std::greater(), [&](size_t i) { return energy_per_line[i]; });
  std::vector<size_t> max_ranks(jobs.size());
  for (const size_t i : matrices) {
    const size_t fitting = std::min(room, floats / 5) / lines_in(*jobs[i]) / kPanel * kPanel;
    max_ranks[i] = std::min(round_up(wanted_max_rank(*jobs[i], affordable), kPanel), fitting);
    room -= max_ranks[i] * lines_in(*jobs[i]);
  }
  return max_ranks;
}

}  // namespace shoestring
