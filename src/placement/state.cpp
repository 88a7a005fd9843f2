#include "placement/state.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "placement/axis.h"
#include "shoestring/error.h"

namespace shoestring::placement {
namespace {

constexpr uint64_t kMostAspect = 2;

}  // namespace

ParameterCut::ParameterCut(const Parameter& parameter, const PlaceOptions& options)
    : options_(options),
      copies_(parameter.copies),
      merged_(merge_axes(parameter.shape, options.blocking)),
      longest_(static_cast<size_t>(std::ranges::max_element(merged_) - merged_.begin())),
      by_axis_(merged_.size(), options.blocking) {
  for (size_t a = 0; a < merged_.size() && options.width; ++a) {
    if (a != longest_) by_axis_[a].limit = std::min(*options.width, options.blocking.limit);
  }
}

std::vector<size_t> ParameterCut::sides_of(const Shape& block) const {
  const uint64_t count = Tensor{.shape = block}.size();
  std::vector<size_t> sides;
  for (size_t a = 0; a < block.size(); ++a) {
    const bool is_in_proportion = block[a] <= kMostAspect * (count / block[a]);
    const bool is_spared = options_.width && a == longest_;
    if ((options_.all_sides || is_in_proportion) && !is_spared) sides.push_back(a);
  }
  return sides;
}

Costs ParameterCut::costs_of(const Shape& block) const {
  const uint64_t count = Tensor{.shape = block}.size();
  if (count > uint64_t{1} << 50) throw Unsupported("a block is beyond any memory");
  const uint64_t size = element_bytes(options_.dtype);
  uint64_t work = 0;
  uint64_t state = copies_ * count * (options_.is_compact ? 2 : size);
  for (const size_t side : sides_of(block)) {
    work += block[side] * block[side] * block[side];
    state += 2 * block[side] * block[side] * size;
  }
  return {round_up(count * size, kSlotAlignment), work, state};
}

void ParameterCut::for_each_shape(const std::function<void(const Shape&, double)>& visit) const {
  if (merged_[0] == 0) return;
  Shape block = merged_;
  const auto choose = [&](const auto& self, size_t a, double count) -> void {
    if (a == block.size()) {
      visit(block, count);
      return;
    }
    for (const auto& [length, pieces] : Axis(merged_[a], by_axis_[a]).lengths()) {
      block[a] = length;
      if (pieces > 0) self(self, a + 1, count * static_cast<double>(pieces));
    }
  };
  choose(choose, 0, 1);
}

}  // namespace shoestring::placement
