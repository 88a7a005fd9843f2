#include "base/resizing.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/dtype.h"
#include "base/tensor.h"
#include "base/values.h"

namespace shoestring {
namespace {

// Calls `visit(first, count, is_common)` for stretches of values that cover the tensor in order.
void for_each_stretch(const Tensor& whole, const Shape& common,
                      const std::function<void(size_t, size_t, bool)>& visit) {
  // A line runs along the last axis that has grown.
  size_t axis = common.size() - 1;
  uint64_t inner = count_values(whole.dtype, {});
  for (; axis > 0 && common[axis] == whole.shape[axis]; --axis) inner *= common[axis];
  const uint64_t length = whole.shape[axis] * inner;

  for (uint64_t line = 0; line * length < count_values(whole.dtype, whole.shape); ++line) {
    bool is_inside = true;
    for (uint64_t rest = line, outer = axis; outer-- > 0; rest /= whole.shape[outer]) {
      is_inside = is_inside && rest % whole.shape[outer] < common[outer];
    }
    const uint64_t shared = is_inside ? common[axis] * inner : 0;
    if (shared != 0) visit(line * length, shared, true);
    if (shared != length) visit((line * length) + shared, length - shared, false);
  }
}

}  // namespace

Shape common_shape(const Shape& one, const Shape& other) {
  Shape common(one.size());
  std::ranges::transform(one, other, common.begin(), std::ranges::min);
  return common;
}

Tensor crop(const Tensor& tensor, const Shape& shape) {
  Tensor corner = tensor;
  corner.shape = shape;
  if (!tensor.strides.empty() || shape == tensor.shape) return corner;
  corner.strides.resize(shape.size());
  for (uint64_t stride = 1, axis = shape.size(); axis-- > 0; stride *= tensor.shape[axis]) {
    corner.strides[axis] = static_cast<int64_t>(stride);
  }
  return corner;
}

bool is_prefix(const Shape& common, const Shape& whole) {
  return common.empty() || std::equal(common.begin() + 1, common.end(), whole.begin() + 1);
}

Tensor cut_rim(const Tensor& whole, const Shape& common) {
  const Values values(whole);
  const Tensor corner = crop(whole, common);
  Tensor rim{whole.name, whole.dtype, {whole.size() - corner.size()}};
  if (values.contiguous() != nullptr && is_prefix(common, whole.shape)) {
    rim.data = values.contiguous() + corner.nbytes();
    return rim;
  }
  rim = allocate_tensors({{rim}}).items[0];
  size_t filled = 0;
  for_each_stretch(whole, common, [&](size_t first, size_t count, bool is_common) {
    if (is_common) return;
    values.copy(first, count, writable(rim, filled));
    filled += count;
  });
  return rim;
}

void join_rim(const Tensor& common, const Tensor& rim, const Tensor& whole) {
  const size_t size = size_of(value_type(whole.dtype));
  size_t common_used = 0;
  size_t rim_used = 0;
  for_each_stretch(whole, common.shape, [&](size_t first, size_t count, bool is_common) {
    size_t& used = is_common ? common_used : rim_used;
    std::memcpy(writable(whole, first), writable(is_common ? common : rim, used), count * size);
    used += count;
  });
}

}  // namespace shoestring
