#include "collective/shares.h"

#include <algorithm>
#include <span>
#include <string>

#include "base/tensor.h"
#include "shoestring/budget.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Up to here a gather's traffic is at most twice the sharded, which rounds twice.
constexpr size_t kMostGatheringRanks = 4;

size_t count_of(const Shape& shape) {
  if (!is_possible(DType::kFloat32, shape)) throw Error("a tensor's shape is beyond any memory");
  return Tensor{.shape = shape}.size();
}

// Each row goes to the share in which its middle lies.
void cut(const Shape& shape, size_t tensor, size_t offset, Bucket& bucket) {
  const size_t count = count_of(shape);
  if (count == 0) return;
  const auto first_axis = std::ranges::find_if(shape, [](uint64_t length) { return length > 1; });
  const size_t rows = first_axis == shape.end() ? 1 : *first_axis;
  const size_t width = count / rows;
  const size_t share_size = (bucket.values + bucket.shares.size() - 1) / bucket.shares.size();
  for (size_t row = 0; row < rows;) {
    const size_t start = offset + (row * width);
    const size_t middle = start + (width / 2);
    const size_t owner = middle / share_size;
    const size_t room = ((owner + 1) * share_size) - middle;
    const size_t taken = std::min(rows - row, (room + width - 1) / width);
    bucket.shares[owner].pieces.push_back(
        {start, taken * width, width == 1 ? Shape{taken} : Shape{taken, width}, tensor});
    row += taken;
  }
}

Bucket bucket_of(std::span<const Shape> shapes, size_t shares) {
  Bucket bucket{.tensors = shapes.size(), .shares = std::vector<Share>(shares)};
  for (const Shape& shape : shapes) bucket.values += count_of(shape);
  size_t offset = 0;
  for (size_t i = 0; i < shapes.size(); ++i) {
    cut(shapes[i], i, offset, bucket);
    offset += count_of(shapes[i]);
  }
  return bucket;
}

// Each message gets room for its headers and a few values, and the rest goes by size.
void size_messages(std::vector<Bucket>& buckets, uint64_t max_bytes) {
  uint64_t least = 0;
  uint64_t values = 0;
  for (Bucket& bucket : buckets) {
    values += bucket.values;
    for (Share& share : bucket.shares) {
      share.message_size = least_useful_cap(share.pieces.size(), share.values());
      least += share.message_size;
    }
  }
  if (max_bytes < least) {
    throw BudgetTooSmall("a cap of " + std::to_string(max_bytes) + " bytes is too small: the " +
                             "headers of these tensors need " + std::to_string(least),
                         least);
  }
  // Five bytes a value are enough to be exact.
  const double spare = static_cast<double>(std::min(max_bytes - least, 5 * values));
  const double per_value = spare / static_cast<double>(std::max<uint64_t>(values, 1));
  for (Bucket& bucket : buckets) {
    for (Share& share : bucket.shares) {
      share.message_size += static_cast<uint64_t>(per_value * static_cast<double>(share.values()));
    }
  }
}

}  // namespace

size_t Share::values() const {
  size_t values = 0;
  for (const Piece& piece : pieces) values += piece.count;
  return values;
}

uint64_t Bucket::bytes_sent(size_t rank, size_t ranks) const {
  const Share& own = share_of(rank);
  uint64_t bytes = (ranks - 1) * own.message_size;
  for (const Share& share : shares) bytes += &share == &own ? 0 : share.message_size;
  return bytes;
}

size_t shares_among(Route route, size_t ranks) {
  const bool is_sharded =
      route == Route::kAuto ? ranks > kMostGatheringRanks : route == Route::kSharded;
  return is_sharded ? ranks : 1;
}

std::vector<Bucket> plan_buckets(const std::vector<Shape>& shapes,
                                 const AllReduceOptions& options) {
  const size_t shares = shares_among(options.route, options.ranks);
  uint64_t left = 0;
  for (const Shape& shape : shapes) left += count_of(shape);

  std::vector<Bucket> buckets;
  for (std::span<const Shape> rest = shapes; !rest.empty();) {
    size_t length = 0;
    uint64_t values = 0;
    // A small remainder joins the last bucket.
    do {
      values += count_of(rest[length++]);
    } while (length < rest.size() &&
             (values < options.bucket_values || left - values < options.bucket_values / 2));
    buckets.push_back(bucket_of(rest.first(length), shares));
    rest = rest.subspan(length);
    left -= values;
  }
  size_messages(buckets, options.max_bytes);
  return buckets;
}

}  // namespace shoestring
