// Cutting parameters into the blocks that Shampoo preconditions apart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring::placement {

inline constexpr size_t kMaxBlocks = size_t{1} << 21;

struct Blocking {
  uint64_t limit = 1024;    // on a block's axes
  size_t min_axes = 1;      // merging stops there; 2 keeps a small matrix from becoming a vector
  bool from_first = false;  // merging scans from the last axis unless this is set
  bool even = false;        // an axis is cut into nearly equal pieces, and not at the limit
};

// Drops axes of length 1, and multiplies neighbours while that stays within the limit. A scalar
// becomes (1). Row-major data stays as it is. Throws Error.
Shape merge_axes(const Shape& shape, const Blocking& blocking);

struct Block {
  Shape offsets;
  Shape shape;

  bool operator==(const Block&) const = default;
};

// Cuts without merging, the last axis fastest. An empty tensor has no blocks. Throws Error, and
// Unsupported past kMaxBlocks.
std::vector<Block> cut(const Shape& shape, const Blocking& blocking);

// The same, with a blocking for each axis.
std::vector<Block> cut(const Shape& shape, const std::vector<Blocking>& by_axis);

// The same blocks as views of a dense tensor with any strides.
std::vector<Tensor> split(const Tensor& tensor, const Blocking& blocking);

using Range = std::pair<uint64_t, uint64_t>;  // half open

// Of groups of these sizes that follow one another. Throws Error if their sum passes 64 bits.
std::vector<Range> ranges_of(const std::vector<uint64_t>& counts);

// Likewise for the slots of a buffer, each rounded up to a multiple of 64 bytes.
std::vector<Range> aligned_slots(const std::vector<uint64_t>& sizes);

// The places among `count` items at which the mask is true. Throws Error for another length.
std::vector<size_t> selected(size_t count, const std::vector<bool>& mask);

size_t element_bytes(DType dtype);

}  // namespace shoestring::placement
