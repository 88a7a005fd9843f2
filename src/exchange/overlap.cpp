#include "exchange/overlap.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <tuple>

#include "base/dtype.h"

namespace shoestring {
namespace {

struct Axis {
  int64_t stride;  // in bytes
  int64_t length;

  bool operator==(const Axis&) const = default;
};

// Those longer than 1.
std::vector<Axis> axes_of(const Tensor& tensor) {
  const auto size = static_cast<int64_t>(size_of(tensor.dtype));
  std::vector<Axis> axes;
  int64_t row_major = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    const auto length = static_cast<int64_t>(tensor.shape[axis]);
    const int64_t stride = tensor.strides.empty() ? row_major : tensor.strides[axis];
    if (length > 1) axes.push_back({stride * size, length});
    row_major *= length;
  }
  return axes;
}

}  // namespace

bool is_same_view(const Tensor& one, const Tensor& other) {
  return one.data == other.data && one.dtype == other.dtype && one.shape == other.shape &&
         axes_of(one) == axes_of(other);
}

bool may_overlap_itself(const Tensor& tensor) {
  std::vector<Axis> axes = axes_of(tensor);
  for (Axis& axis : axes) axis.stride = std::abs(axis.stride);
  std::ranges::sort(axes, {}, &Axis::stride);
  auto reach = static_cast<int64_t>(size_of(tensor.dtype));
  for (const auto [stride, length] : axes) {
    if (stride < reach) return true;
    reach += stride * (length - 1);
  }
  return false;
}

std::vector<std::vector<size_t>> group_by_memory(std::span<const Tensor> tensors) {
  std::vector<std::tuple<intptr_t, intptr_t, size_t>> extents;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].size() == 0) continue;
    auto begin = reinterpret_cast<intptr_t>(tensors[i].data);
    intptr_t end = begin + static_cast<intptr_t>(size_of(tensors[i].dtype));
    for (const auto [stride, length] : axes_of(tensors[i])) {
      (stride < 0 ? begin : end) += stride * (length - 1);
    }
    extents.emplace_back(begin, end, i);
  }
  std::ranges::sort(extents);

  std::vector<std::vector<size_t>> groups;
  for (intptr_t reach = INTPTR_MIN; const auto& [begin, end, index] : extents) {
    if (begin >= reach) groups.emplace_back();
    groups.back().push_back(index);
    reach = std::max(reach, end);
  }
  for (std::vector<size_t>& group : groups) std::ranges::sort(group);
  return groups;
}

}  // namespace shoestring
