#include "shoestring/all_reduce.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "base/interrupt.h"
#include "base/parallel.h"
#include "collective/message.h"
#include "collective/shares.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

using Sizes = std::vector<uint64_t>;

double root_mean_square(std::span<const float> values) {
  const auto square = [](double value) { return value * value; };
  const double sum = std::transform_reduce(values.begin(), values.end(), 0.0, std::plus(), square);
  return std::sqrt(sum / static_cast<double>(values.size()));
}

// One rank's part in averaging one bucket.
class Round {
 public:
  Round(const Bucket& bucket, const AllReduceOptions& options, std::span<float> values,
        std::span<const float> residual, const AllToAll& exchange)
      : bucket_(bucket), options_(options), values_(values), exchange_(exchange) {
    for (const Share& share : bucket.shares) {
      std::vector<double>& sizes = sizes_.emplace_back();
      for (const Piece& piece : share.pieces)
        sizes.push_back(root_mean_square(values.subspan(piece.offset, piece.count)));
    }
    for (size_t i = 0; i < values.size(); ++i) values[i] += residual[i];
    check_finite(values);
  }

  // Sends each share to its owner, and adds those that come in to this rank's own. That one stays
  // exact until `spread`, so the residual of the second rounding needs no other place.
  void sum_own_share() {
    Bytes outgoing;
    Sizes sent;
    for (size_t owner = 0; owner < options_.ranks; ++owner) {
      const Bytes slot = owner == options_.rank ? Bytes() : slot_of(owner);
      if (!slot.empty() && is_sound()) open(slot, owner, options_.rank).add_to(values_, -1);
      outgoing.insert(outgoing.end(), slot.begin(), slot.end());
      sent.push_back(slot.size());
    }
    const size_t own = options_.rank;
    Sizes received(options_.ranks, bucket_.shares[own].slot_size);
    received[own] = 0;
    for_each_arrival(outgoing, sent, received, [&](ByteSpan bytes, size_t rank) {
      if (rank == own || !is_sound()) return;
      guarded([&] {
        const Slot slot = open(bytes, own, rank);
        is_finite_ = !slot.is_overflow();
        slot.add_to(values_, 1);
        for (size_t i = 0; i < sizes_[own].size(); ++i) {
          if (slot.holds(i)) sizes_[own][i] = std::max(sizes_[own][i], DBL_MIN);
        }
      });
    });
    for (const Piece& piece : bucket_.shares[own].pieces) {
      check_finite(values_.subspan(piece.offset, piece.count));
    }
  }

  // Sends this rank's share to all, and adds up what all have sent in the order of their ranks.
  bool spread(std::span<float> mean) {
    const auto share_of = [&](size_t rank) { return bucket_.shares.size() == 1 ? 0 : rank; };
    const Bytes own = slot_of(share_of(options_.rank));
    Bytes outgoing;
    Sizes received;
    for (size_t rank = 0; rank < options_.ranks; ++rank) {
      outgoing.insert(outgoing.end(), own.begin(), own.end());
      received.push_back(bucket_.shares[share_of(rank)].slot_size);
    }
    std::ranges::fill(mean, 0.0F);
    bool is_finite = true;
    const Sizes sent(options_.ranks, own.size());
    for_each_arrival(outgoing, sent, received, [&](ByteSpan bytes, size_t rank) {
      const Slot slot = open(bytes, share_of(rank), rank);
      is_finite &= !slot.is_overflow();
      slot.add_to(mean, 1 / static_cast<float>(options_.ranks));
      if (rank == options_.rank) slot.add_to(values_, -1);
    });
    return is_finite;
  }

 private:
  bool is_sound() const { return is_finite_ && failure_.empty(); }

  void check_finite(std::span<const float> values) {
    int outside = 0;
    for (const float value : values) {
      outside |= static_cast<int>(!(std::abs(value) <= std::numeric_limits<float>::max()));
    }
    is_finite_ &= outside == 0;
  }

  // A rank that threw before its last message would leave the others waiting.
  template <class Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (const std::exception& error) {
      failure_ = error.what();
    }
  }

  Bytes slot_of(size_t share) {
    Bytes slot;
    if (is_sound()) {
      guarded([&] { slot = pack_slot(bucket_.shares[share], values_, sizes_[share], options_); });
    }
    if (is_sound()) return slot;
    const SlotKind kind = failure_.empty() ? SlotKind::kOverflow : SlotKind::kFailure;
    return write_slot(kind, failure_, bucket_.shares[share].slot_size);
  }

  Slot open(ByteSpan bytes, size_t share, size_t rank) const {
    return {bytes, bucket_.shares[share], rank, options_.threads};
  }

  template <class Take>
  void for_each_arrival(ByteSpan outgoing, const Sizes& sent, const Sizes& received,
                        const Take& take) {
    const Bytes incoming = exchange_(outgoing, sent, received);
    if (incoming.size() != std::reduce(received.begin(), received.end())) {
      throw Error("the transport has given another number of bytes than it was asked for");
    }
    ByteSpan rest = incoming;
    for (size_t rank = 0; rank < received.size(); ++rank) {
      take(rest.first(received[rank]), rank);
      rest = rest.subspan(received[rank]);
    }
  }

  const Bucket& bucket_;
  const AllReduceOptions& options_;
  std::span<float> values_;
  const AllToAll& exchange_;
  std::vector<std::vector<double>> sizes_;  // by share and piece, for `pack_slot`
  bool is_finite_ = true;
  std::string failure_;
};

}  // namespace

struct AllReduce::Plan {
  AllReduceOptions options;
  std::vector<Bucket> buckets;
};

AllReduce::AllReduce(const std::vector<Shape>& shapes, const AllReduceOptions& options) {
  check_threads(options.threads);
  if (options.rank >= options.ranks) {
    throw Error("there is no rank " + std::to_string(options.rank) + " among " +
                std::to_string(options.ranks));
  }
  plan_ = std::make_shared<Plan>(Plan{options, plan_buckets(shapes, options)});
}

std::vector<size_t> AllReduce::bucket_lengths() const {
  std::vector<size_t> lengths(plan_->buckets.size());
  std::ranges::transform(plan_->buckets, lengths.begin(), &Bucket::tensors);
  return lengths;
}

uint64_t AllReduce::bytes_sent() const {
  const AllReduceOptions& options = plan_->options;
  uint64_t bytes = 0;
  for (const Bucket& bucket : plan_->buckets) {
    const Share& own = bucket.shares[bucket.shares.size() == 1 ? 0 : options.rank];
    bytes += (options.ranks - 1) * own.slot_size;
    for (const Share& share : bucket.shares) bytes += &share == &own ? 0 : share.slot_size;
  }
  return bytes;
}

bool AllReduce::average(size_t bucket, std::span<float> values, std::span<const float> residual,
                        std::span<float> mean, const AllToAll& exchange) const {
  if (bucket >= plan_->buckets.size()) throw Error("there is no bucket " + std::to_string(bucket));
  const Bucket& plan = plan_->buckets[bucket];
  if (values.size() != plan.values || residual.size() != plan.values ||
      mean.size() != plan.values) {
    throw Error("bucket " + std::to_string(bucket) + " has " + std::to_string(plan.values) +
                " values, and so must each of its arrays");
  }
  const DefaultFloatMode mode;
  const Uninterrupted for_the_other_ranks;
  Round round(plan, plan_->options, values, residual, exchange);
  if (plan.shares.size() > 1) round.sum_own_share();
  return round.spread(mean);
}

}  // namespace shoestring
