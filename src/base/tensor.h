// Checking callers' tensors, finding them by name, and making new ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/hash.h"
#include "shoestring/tensor.h"

namespace shoestring {

inline constexpr size_t kMaxAxes = 64;
inline constexpr size_t kMaxTensors = size_t{1} << 20;
inline constexpr size_t kMaxNameBytes = 4096;

// Throws Unsupported above kMaxTensors.
void check_tensor_count(size_t count);

// Whether a tensor of this shape can exist: its axes are few enough, and its size in bytes, with
// empty axes taken as 1, is below 2^62.
bool is_possible(DType dtype, const Shape& shape);

// A copy of the views in which a list's tensors are named by position, so that everything behind
// the public API can go by name. Throws Error if a view is invalid or a name comes twice.
Tensors checked(const Tensors& tensors);

inline bool have_same_layout(const Tensor& one, const Tensor& other) {
  return one.dtype == other.dtype && one.shape == other.shape;
}

// A sparse tensor's elements as a vector. Any other tensor as it is.
Tensor stored_part(const Tensor& tensor);

using NameIndex = std::unordered_map<std::string, size_t, NameHash>;
NameIndex index_names(const Tensors& tensors);

// ForkSafeMutex names, dtypes and shapes into a result for the caller: row-major tensors of zeros
// that own their memory, with no names if they are a list. Sparse ones keep their positions. If
// `firsts` is given, each tensor shares the memory of the one with that index, which is itself or
// an earlier one.
Tensors allocate_tensors(Tensors like, std::span<const size_t> firsts = {});

// Where value `position` lies in a tensor from `allocate_tensors`.
uint8_t* writable(const Tensor& tensor, size_t position = 0);

}  // namespace shoestring
