#include "exchange/depth.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "exchange/distortion.h"
#include "kernels/product.h"

namespace shoestring {
namespace {

// Zero unless the tensor is a matrix.
size_t lines_in(const Draft& draft) {
  const Tiling& tiling = draft.tiling;
  const bool is_matrix = draft.entry.tensor.shape.size() >= 2 && tiling.rows() >= 2;
  return is_matrix ? tiling.rows() + tiling.columns() : 0;
}

size_t wanted_depth(const Draft& draft, double affordable) {
  const Tiling& tiling = draft.tiling;
  const auto depth = static_cast<size_t>(std::clamp(affordable, 32.0, 160.0));
  if (!draft.update.hurried) return std::min({depth, tiling.rows(), tiling.columns()});
  // Beyond this, working on the factors would take longer than the passes over the tensor.
  const size_t cheap = (tiling.values() / lines_in(draft) / 4) + 1;
  return std::min({depth, cheap, size_t{96}});
}

}  // namespace

std::vector<size_t> choose_depths(Drafts drafts, uint64_t limit) {
  const double peak = peak_of(drafts);
  double lines = 0;
  std::vector<size_t> matrices;
  std::vector<double> energy_per_line(drafts.size());
  for (size_t i = 0; i < drafts.size(); ++i) {
    const auto own = static_cast<double>(lines_in(*drafts[i]));
    if (own == 0) continue;
    lines += own;
    matrices.push_back(i);
    for (const Forecast& tile : drafts[i]->forecasts)
      energy_per_line[i] += tile.error(HUGE_VAL, peak * drafts[i]->scale) / own;
  }
  // A value of a factor takes two or three bits, and some tensors want far more than their share.
  const double affordable =
      (drafts[0]->update.hurried ? 8 : 24) * static_cast<double>(limit) / lines;

  // Subspaces are all kept at once, and the one being coded takes four times its size again. Where
  // room runs short, as it does for very narrow matrices, those with the most to gain come first.
  const size_t floats = std::max<size_t>(values_in(drafts), 6 << 20);
  size_t room = floats / 3;
  std::ranges::stable_sort(matrices, std::greater(), [&](size_t i) { return energy_per_line[i]; });
  std::vector<size_t> depths(drafts.size());
  for (const size_t i : matrices) {
    const size_t fitting = std::min(room, floats / 5) / lines_in(*drafts[i]) / kPanel * kPanel;
    depths[i] = std::min(round_up(wanted_depth(*drafts[i], affordable), kPanel), fitting);
    room -= depths[i] * lines_in(*drafts[i]);
  }
  return depths;
}

}  // namespace shoestring
