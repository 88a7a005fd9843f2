// How one parameter is cut, and what state its blocks need.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "placement/assign.h"
#include "shoestring/placement.h"

namespace shoestring::placement {

class ParameterCut {
 public:
  ParameterCut(const Parameter& parameter, const PlaceOptions& options);

  const Shape& merged() const { return merged_; }
  std::vector<Block> blocks() const { return cut(merged_, by_axis_); }
  std::vector<size_t> sides_of(const Shape& block) const;
  Costs costs_of(const Shape& block) const;

  // Calls `visit(shape, count)` for each shape of block, in no time by the number of blocks.
  void for_each_shape(const std::function<void(const Shape&, double)>& visit) const;

 private:
  const PlaceOptions& options_;
  uint64_t copies_;
  Shape merged_;
  size_t longest_;
  std::vector<Blocking> by_axis_;
};

}  // namespace shoestring::placement
