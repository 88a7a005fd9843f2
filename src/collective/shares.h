// Cutting a model into buckets, and each bucket into the shares that travel as one packet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shoestring/all_reduce.h"

namespace shoestring {

// Some whole rows of a tensor, as a matrix or a vector.
struct Piece {
  size_t offset;  // of its first value in the bucket
  size_t count;
  Shape shape;
};

struct Share {
  std::vector<Piece> pieces{};
  uint64_t message_size = 0;  // in bytes
};

struct Bucket {
  size_t tensors = 0;
  size_t values = 0;
  std::vector<Share> shares{};  // one for each rank, or just one if they gather
};

// Throws BudgetTooSmall and Error.
std::vector<Bucket> plan_buckets(const std::vector<Shape>& shapes, const AllReduceOptions& options);

}  // namespace shoestring
