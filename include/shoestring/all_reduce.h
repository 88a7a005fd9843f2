// The mean over ranks, in a fixed number of bytes and with error feedback.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shoestring/options.h"
#include "shoestring/progress.h"
#include "shoestring/tensor.h"

namespace shoestring {

enum class Route : uint8_t {
  kAuto,     // gathers among up to four ranks, and shards among more
  kGather,   // each rank sends its packet to every other
  kSharded,  // each rank sums one share and packs it again, so its traffic is under twice the cap
};

// All ranks must give the same, but for `rank` and `threads`.
struct AllReduceOptions {
  size_t rank = 0;
  size_t ranks = 1;
  uint64_t max_bytes = 0;  // for one rank's values, over all buckets
  Route route = Route::kAuto;
  uint64_t bucket_values = uint64_t{1} << 22;  // a bucket is closed once it has this many
  Effort effort = Effort::kBest;
  int threads = 1;
  // If above 0, the values are no gradients but *moves*: how far each rank's weights have come from
  // the shared ones in so many steps. The result is then the step for those to take, as in Sync.
  // The sparser the packets, the more it exceeds the mean. `effort` is then ignored.
  uint64_t local_steps = 0;
};

// The caller's transport. It sends the first `sent[0]` bytes to rank 0, the next `sent[1]` to rank
// 1 and so on, and gives what has come from each rank, this one included, end to end.
using AllToAll = std::function<Bytes(ByteSpan outgoing, std::span<const uint64_t> sent,
                                     std::span<const uint64_t> received)>;

// A plan for averaging float32 tensors, a bucket of neighbours at a time. Every message has a size
// that all ranks know beforehand. The caller keeps the residuals, and buckets may run on threads of
// their own.
class AllReduce {
 public:
  // Throws BudgetTooSmall and Error.
  AllReduce(const std::vector<Shape>& shapes, const AllReduceOptions& options);

  // The number of tensors in each bucket.
  std::vector<size_t> bucket_lengths() const;

  // What this rank sends to the others, over all buckets.
  uint64_t bytes_sent() const;

  Progress progress() const;

  // Writes `mean`, with the same bits on every rank. Each span has the bucket's tensors end to
  // end. `values` is overwritten with the residual for the next call. A tensor of zeros has had no
  // gradient, so it keeps its residual for later. A tensor's error counts relative to its own scale
  // if that is below the usual.
  // `residual` may be `mean` itself.
  //
  // Throws NonFinite on every rank if any has a NaN or an infinity, and Error on every rank if one
  // cannot pack. `values` and `mean` are then of no use, and `residual` still holds.
  void average(size_t bucket, std::span<float> values, std::span<const float> residual,
               std::span<float> mean, const AllToAll& exchange) const;

 private:
  struct Plan;
  std::shared_ptr<Plan> plan_;
};

}  // namespace shoestring
