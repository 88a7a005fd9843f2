#include "shoestring/blocking.h"

#include <algorithm>
#include <string>

#include "base/bytes.h"
#include "base/tensor.h"
#include "placement/axis.h"
#include "shoestring/error.h"

namespace shoestring::placement {
namespace {

void check(const Shape& shape, const Blocking& blocking) {
  if (blocking.limit < 1) throw Error("the limit on a block's axes must be at least 1");
  if (blocking.min_axes < 1) throw Error("min_axes must be at least 1");
  if (!is_possible(DType::kUInt8, shape)) throw Error("a tensor's shape is beyond any memory");
}

}  // namespace

Shape merge_axes(const Shape& shape, const Blocking& blocking) {
  check(shape, blocking);
  if (Tensor{.shape = shape}.size() == 0) return {0};
  Shape axes = shape;
  std::erase(axes, 1);
  if (axes.empty()) return {1};
  if (!blocking.from_first) std::ranges::reverse(axes);
  Shape merged = {axes[0]};
  for (size_t i = 1; i < axes.size(); ++i) {
    const bool has_axes_to_spare = merged.size() + axes.size() - i > blocking.min_axes;
    if (has_axes_to_spare && merged.back() * axes[i] <= blocking.limit) {
      merged.back() *= axes[i];
    } else {
      merged.push_back(axes[i]);
    }
  }
  if (!blocking.from_first) std::ranges::reverse(merged);
  return merged;
}

std::vector<Block> cut(const Shape& shape, const Blocking& blocking) {
  check(shape, blocking);
  return cut(shape, std::vector(shape.size(), blocking));
}

std::vector<Block> cut(const Shape& shape, const std::vector<Blocking>& by_axis) {
  if (by_axis.size() != shape.size()) throw Error("there must be one blocking for each axis");
  uint64_t count = 1;
  for (size_t a = 0; a < shape.size(); ++a) {
    check(shape, by_axis[a]);
    count *= Axis(shape[a], by_axis[a]).pieces();
  }
  check_block_count(count);

  std::vector<Block> blocks(count, {shape, shape});
  for (size_t i = 0; i < count; ++i) {
    uint64_t rest = i;
    for (size_t a = shape.size(); a-- > 0;) {
      const Axis axis(shape[a], by_axis[a]);
      const uint64_t piece = rest % axis.pieces();
      blocks[i].offsets[a] = axis.start(piece);
      blocks[i].shape[a] = axis.start(piece + 1) - axis.start(piece);
      rest /= axis.pieces();
    }
  }
  return blocks;
}

std::vector<Tensor> split(const Tensor& tensor, const Blocking& blocking) {
  checked({{tensor}});
  if (tensor.positions) throw Unsupported("a sparse tensor cannot be cut into views");
  Tensor whole = tensor;
  if (whole.strides.empty()) {
    whole.strides.assign(whole.shape.size(), 1);
    for (size_t a = whole.shape.size(); a-- > 1;) {
      whole.strides[a - 1] = whole.strides[a] * static_cast<int64_t>(whole.shape[a]);
    }
  }
  std::vector<Tensor> views;
  for (const Block& block : cut(tensor.shape, blocking)) {
    int64_t offset = 0;
    for (size_t a = 0; a < block.shape.size(); ++a) {
      offset += static_cast<int64_t>(block.offsets[a]) * whole.strides[a];
    }
    Tensor& view = views.emplace_back(whole);
    view.shape = block.shape;
    view.data = static_cast<const uint8_t*>(whole.data) +
                (offset * static_cast<int64_t>(element_bytes(whole.dtype)));
  }
  return views;
}

std::vector<Range> ranges_of(const std::vector<uint64_t>& counts) {
  std::vector<Range> ranges;
  uint64_t start = 0;
  for (const uint64_t count : counts) {
    if (count > UINT64_MAX - start) throw Error("the counts add up to more than 64 bits hold");
    ranges.emplace_back(start, start + count);
    start += count;
  }
  return ranges;
}

std::vector<Range> aligned_slots(const std::vector<uint64_t>& sizes) {
  std::vector<uint64_t> aligned;
  for (const uint64_t size : sizes) {
    if (size > UINT64_MAX - kSlotAlignment) throw Error("a size is beyond any memory");
    aligned.push_back(round_up(size, kSlotAlignment));
  }
  return ranges_of(aligned);
}

std::vector<size_t> selected(size_t count, const std::vector<bool>& mask) {
  if (mask.size() != count) {
    throw Error("a mask of " + std::to_string(mask.size()) + " cannot select among " +
                std::to_string(count) + " items");
  }
  std::vector<size_t> places;
  for (size_t i = 0; i < count; ++i) {
    if (mask[i]) places.push_back(i);
  }
  return places;
}

size_t element_bytes(DType dtype) { return Tensor{.dtype = dtype}.nbytes(); }

}  // namespace shoestring::placement
