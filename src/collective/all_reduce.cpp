#include "shoestring/all_reduce.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <optional>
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
      std::vector<double>& magnitudes = magnitudes_.emplace_back();
      for (const Piece& piece : share.pieces)
        magnitudes.push_back(root_mean_square(values.subspan(piece.offset, piece.count)));
    }
    for (size_t i = 0; i < values.size(); ++i) values[i] += residual[i];
  }

  // Sends each share to its owner, and adds those that come in to this rank's own. That one stays
  // exact until `spread`, so the residual of the second rounding needs no other place.
  void sum_own_share() {
    const size_t own = options_.rank;
    Bytes outgoing;
    Sizes sent(options_.ranks);
    for (size_t owner = 0; owner < options_.ranks; ++owner) {
      if (owner == own) continue;
      std::optional<OutgoingMessage> message;
      guarded([&] { pack(owner, message).subtract(); });
      const Bytes bytes = bytes_of(message, owner);
      outgoing.insert(outgoing.end(), bytes.begin(), bytes.end());
      sent[owner] = bytes.size();
    }
    Sizes received(options_.ranks, bucket_.shares[own].message_size);
    received[own] = 0;
    for_each_arrival(outgoing, sent, received, [&](ByteSpan bytes, size_t rank) {
      if (rank == own) return;
      guarded([&] {
        const IncomingMessage message(bytes, bucket_.shares[own], rank, options_.threads);
        is_finite_ = message.is_finite();
        message.add_to({values_, 1});
        for (const size_t i : message.pieces())
          magnitudes_[own][i] = std::max(magnitudes_[own][i], DBL_MIN);
      });
    });
  }

  // Sends this rank's share to all, and adds up what all have sent in the order of their ranks.
  void spread(std::span<float> mean) {
    const auto share_of = [&](size_t rank) { return bucket_.shares.size() == 1 ? 0 : rank; };
    std::optional<OutgoingMessage> own;
    guarded([&] { pack(share_of(options_.rank), own); });
    const Bytes own_bytes = bytes_of(own, share_of(options_.rank));
    Bytes outgoing;
    Sizes received;
    for (size_t rank = 0; rank < options_.ranks; ++rank) {
      outgoing.insert(outgoing.end(), own_bytes.begin(), own_bytes.end());
      received.push_back(bucket_.shares[share_of(rank)].message_size);
    }
    std::ranges::fill(mean, 0.0F);
    const Sums sums{mean, 1 / static_cast<float>(options_.ranks)};
    bool are_all_finite = true;
    const Sizes sent(options_.ranks, own_bytes.size());
    for_each_arrival(outgoing, sent, received, [&](ByteSpan bytes, size_t rank) {
      if (rank == options_.rank && own) {
        own->subtract(sums);
        return;
      }
      const IncomingMessage message(bytes, bucket_.shares[share_of(rank)], rank, options_.threads);
      are_all_finite &= message.is_finite();
      message.add_to(sums);
    });
    if (!are_all_finite) throw NonFinite("the values of some rank hold a NaN or an infinity");
  }

 private:
  bool is_sound() const { return is_finite_ && !failure_; }

  // A rank that threw before its last message would leave the others waiting. So it notes what has
  // gone wrong, does no more work, and says so in each later message.
  template <class Work>
  void guarded(const Work& work) {
    try {
      if (is_sound()) work();
    } catch (const NonFinite&) {
      is_finite_ = false;
    } catch (const std::exception& error) {
      failure_ = error.what();
    }
  }

  OutgoingMessage& pack(size_t share, std::optional<OutgoingMessage>& message) {
    return message.emplace(bucket_.shares[share], values_, magnitudes_[share], options_);
  }

  Bytes bytes_of(const std::optional<OutgoingMessage>& message, size_t share) const {
    if (message && is_sound()) return message->bytes();
    return write_refusal(failure_ ? MessageKind::kFailure : MessageKind::kNonFinite,
                         failure_.value_or(""), bucket_.shares[share].message_size);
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
  std::vector<std::vector<double>> magnitudes_;  // by share and piece, for an OutgoingMessage
  bool is_finite_ = true;
  std::optional<std::string> failure_;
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
    bytes += (options.ranks - 1) * own.message_size;
    for (const Share& share : bucket.shares) bytes += &share == &own ? 0 : share.message_size;
  }
  return bytes;
}

void AllReduce::average(size_t bucket, std::span<float> values, std::span<const float> residual,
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
  round.spread(mean);
}

}  // namespace shoestring
