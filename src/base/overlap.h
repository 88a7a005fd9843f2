// Which tensors lie in the same memory, and which are one tensor under several names.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// Whether each element of one is the other's element at that index.
bool is_same_view(const Tensor& one, const Tensor& other);

// False only if no two of its elements share memory.
bool may_overlap_itself(const Tensor& tensor);

// Sorts the indices of all tensors that are not empty into groups that share no memory with each
// other. Within a group they ascend.
std::vector<std::vector<size_t>> group_by_memory(std::span<const Tensor> tensors);

// For each tensor, the first that is the same view, which is most often itself.
std::vector<size_t> find_first_views(std::span<const Tensor> tensors);

// Judged by its first and last values. It has some.
bool looks_constant(const Tensor& tensor);

// As `find_first_views`, but copies count too, as a cloned state dict has them. Tensors that look
// constant do not count as copies: biases of zeros are equal without being tied.
std::vector<size_t> find_ties(std::span<const Tensor> tensors);

// A row-major copy of dense tensors, from `allocate_tensors`. Same views stay so.
Tensors copy_of(const Tensors& tensors);

}  // namespace shoestring
