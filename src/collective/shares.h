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
  size_t tensor;  // its place in the bucket
};

struct Share {
  std::vector<Piece> pieces{};
  uint64_t message_size = 0;   // in bytes
  bool prefers_speed = false;  // as a large packet does, whatever its own size

  size_t values() const;
};

struct Bucket {
  size_t tensors = 0;
  size_t values = 0;
  std::vector<Share> shares{};  // one for each rank, or just one if they gather

  bool is_sharded() const { return shares.size() > 1; }
  // The one that this rank sends to all.
  const Share& share_of(size_t rank) const { return shares[is_sharded() ? rank : 0]; }
  // What this rank sends to the others.
  uint64_t bytes_sent(size_t rank, size_t ranks) const;
};

size_t shares_among(Route route, size_t ranks);

// Throws BudgetTooSmall and Error.
std::vector<Bucket> plan_buckets(const std::vector<Shape>& shapes, const AllReduceOptions& options);

}  // namespace shoestring
