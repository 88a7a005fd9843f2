#include "collective/round.h"

#include <algorithm>
#include <cfloat>
#include <numeric>
#include <utility>

#include "collective/gauge.h"
#include "kernels/pairs.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

using Sizes = std::vector<uint64_t>;

Sizes sizes_to_owners(const Bucket& bucket, size_t rank) {
  Sizes sizes;
  for (const Share& share : bucket.shares) sizes.push_back(share.message_size);
  sizes[rank] = 0;
  return sizes;
}

Sizes sizes_to_owner(const Bucket& bucket, size_t rank) {
  Sizes sizes(bucket.shares.size(), bucket.shares[rank].message_size);
  sizes[rank] = 0;
  return sizes;
}

Sizes sizes_to_all(const Bucket& bucket, size_t ranks) {
  Sizes sizes;
  for (size_t rank = 0; rank < ranks; ++rank) sizes.push_back(bucket.share_of(rank).message_size);
  return sizes;
}

Bytes send(const AllToAll& transport, ByteSpan outgoing, const Sizes& sent, const Sizes& received) {
  Bytes incoming = transport(outgoing, sent, received);
  if (incoming.size() != std::reduce(received.begin(), received.end()))
    throw Error("the transport has given another number of bytes than it was asked for");
  return incoming;
}

// Calls `take(message, rank)` for each that is not empty.
template <class Take>
void for_each_message(ByteSpan messages, const Sizes& sizes, const Take& take) {
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    if (sizes[rank] != 0) take(messages.first(sizes[rank]), rank);
    messages = messages.subspan(sizes[rank]);
  }
}

// Calls `take(message, rank, factor)` for those to this owner that count.
template <class Take>
void for_each_heard(const Bucket& bucket, const Transcript& transcript, size_t owner,
                    const Take& take) {
  const std::vector<Voice>& voices = transcript.voices;
  for_each_message(transcript.to_this_owner, sizes_to_owner(bucket, owner),
                   [&](ByteSpan bytes, size_t rank) {
                     if (voices[rank].is_heard)
                       take(bytes, rank, voices[rank].weight / voices[owner].weight);
                   });
}

// Multiplies a value that one of the `packets` has by the gain, and one that all have by 1.
void amplify_values(std::span<float> mean, std::span<const uint8_t> senders, double gain,
                    size_t packets) {
  // Between those, the inverse runs in a straight line. It takes no libm, whose last bit differs.
  const auto alone = static_cast<float>(1 / gain);
  const float slope = packets == 1 ? 0 : (1 - alone) / static_cast<float>(packets - 1);
  for (size_t i = 0; i < mean.size(); ++i) {
    const auto others = static_cast<float>(std::max<int>(senders[i], 1) - 1);
    mean[i] /= alone + (slope * others);
  }
}

// The gain suits packets that spread their values evenly. A piece that has got far more than its
// part of them has waited less, and gets less.
void amplify(const Share& share, Sums sums, double gain, size_t packets) {
  constexpr double kBitsForAValue = 11;
  constexpr double kSlack = 8;
  constexpr double kChance = 3;  // values that a small piece may have beyond its part
  const double usual = 8 * static_cast<double>(share.message_size * packets) / kBitsForAValue /
                       static_cast<double>(share.values());
  for (const Piece& piece : share.pieces) {
    const std::span senders = sums.senders.subspan(piece.offset, piece.count);
    const auto sent = static_cast<double>(std::reduce(senders.begin(), senders.end(), uint64_t{0}));
    if (sent == 0) continue;
    const double part = (kSlack * usual * static_cast<double>(piece.count)) + kChance;
    amplify_values(sums.bucket.subspan(piece.offset, piece.count), senders,
                   1 + ((gain - 1) * std::min(part / sent, 1.0)), packets);
  }
}

// Adds up what all have sent, in the order of their ranks. `add_own` may stand in for this rank's
// message, and says whether it has. An owner's sum is in units of its own weight, heard or not.
void merge(const Bucket& bucket, const AllReduceOptions& options, const Transcript& transcript,
           double gain, std::span<float> mean, const std::function<bool(Sums)>& add_own) {
  Bytes senders(gain == 1 ? 0 : mean.size());
  std::ranges::fill(mean, 0.0F);
  const float total = total_weight(transcript.voices);
  bool are_all_finite = true;
  const auto add = [&](ByteSpan bytes, size_t rank) {
    const Voice& voice = transcript.voices[rank];
    if (total == 0 || !(voice.is_heard || bucket.is_sharded())) return;
    const Sums sums{mean, voice.weight / total, senders};
    if (rank == options.rank && add_own(sums)) return;
    const IncomingMessage message(bytes, bucket.share_of(rank), rank, options.threads);
    are_all_finite &= message.is_finite();
    message.add_to(sums);
  };
  for_each_message(transcript.to_all, sizes_to_all(bucket, options.ranks), add);
  if (!are_all_finite) throw NonFinite("the values of some rank hold a NaN or an infinity");
  if (gain == 1) return;
  for (const Share& share : bucket.shares)
    amplify(share, {mean, 1, senders}, gain, options.ranks / bucket.shares.size());
}

}  // namespace

Round::Round(const Bucket& bucket, const AllReduceOptions& options, std::span<float> values,
             Magnitudes magnitudes)
    : bucket_(bucket),
      options_(options),
      values_(values),
      magnitudes_(std::move(magnitudes)),
      offered_(bucket.tensors) {}

// A rank that threw before its last message would leave the others waiting. So it notes what has
// gone wrong, does no more work, and says so in each later message.
template <class Work>
void Round::guarded(const Work& work) {
  try {
    if (is_sound()) work();
  } catch (const NonFinite&) {
    is_finite_ = false;
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
}

const Transcript& Round::exchange(const AllToAll& transport, const Weigh& weigh) {
  bucket_.is_sharded() ? send_to_owners(transport) : spread(transport);
  transcript_.voices = weigh ? weigh() : std::vector<Voice>(options_.ranks);
  if (bucket_.is_sharded()) {
    sum_own_share();
    spread(transport);
  }
  return transcript_;
}

void Round::finish(double gain, std::span<float> mean) {
  merge(bucket_, options_, transcript_, gain, mean, [&](Sums sums) {
    if (own_) own_->subtract(sums);
    return own_.has_value();
  });
}

void Round::send_to_owners(const AllToAll& transport) {
  const size_t own = options_.rank;
  Bytes& outgoing = transcript_.to_owners;
  for (size_t owner = 0; owner < options_.ranks; ++owner) {
    if (owner == own) continue;
    std::optional<OutgoingMessage> message;
    guarded([&] { pack(owner, message).subtract(); });
    const Bytes bytes = bytes_of(message, owner);
    outgoing.insert(outgoing.end(), bytes.begin(), bytes.end());
  }
  transcript_.to_this_owner =
      send(transport, outgoing, sizes_to_owners(bucket_, own), sizes_to_owner(bucket_, own));
}

// Adds what has come in to this rank's own share. That stays exact until `spread`, so the residual
// of the second rounding needs no other place.
void Round::sum_own_share() {
  const size_t own = options_.rank;
  if (!transcript_.voices[own].is_heard) {
    std::ranges::fill(values_, 0.0F);
    std::ranges::fill(magnitudes_[own], 0.0);
  }
  for_each_heard(bucket_, transcript_, own, [&](ByteSpan bytes, size_t rank, float factor) {
    guarded([&] {
      const IncomingMessage message(bytes, bucket_.shares[own], rank, options_.threads);
      is_finite_ = message.is_finite();
      message.add_to({values_, factor});
      for (const size_t i : message.pieces())
        magnitudes_[own][i] = std::max(magnitudes_[own][i], kUnknownMagnitude);
    });
  });
}

// Sends this rank's share to all.
void Round::spread(const AllToAll& transport) {
  const size_t share = bucket_.is_sharded() ? options_.rank : 0;
  guarded([&] { pack(share, own_); });
  const Bytes bytes = bytes_of(own_, share);
  Bytes outgoing;
  for (size_t rank = 0; rank < options_.ranks; ++rank)
    outgoing.insert(outgoing.end(), bytes.begin(), bytes.end());
  transcript_.to_all = send(transport, outgoing, Sizes(options_.ranks, bytes.size()),
                            sizes_to_all(bucket_, options_.ranks));
}

OutgoingMessage& Round::pack(size_t share, std::optional<OutgoingMessage>& message) {
  for (const Piece& piece : bucket_.shares[share].pieces) {
    const std::span own = values_.subspan(piece.offset, piece.count);
    // Energies count only finite values, so a piece with no other would pass for zeros.
    if (peak_exponent(own.data(), own.size()) > FLT_MAX_EXP)
      throw NonFinite("a value is not finite");
    offered_[piece.tensor] += energy_of(own);
  }
  return message.emplace(bucket_.shares[share], values_, magnitudes_[share], options_);
}

Bytes Round::bytes_of(const std::optional<OutgoingMessage>& message, size_t share) const {
  if (message && is_sound()) return message->bytes();
  return write_refusal(failure_ ? MessageKind::kFailure : MessageKind::kNonFinite,
                       failure_.value_or(""), bucket_.shares[share].message_size);
}

void replay(const Bucket& bucket, const AllReduceOptions& options, const Transcript& transcript,
            double gain, std::span<float> mean, std::span<float> residual_change) {
  merge(bucket, options, transcript, gain, mean, [](Sums /*sums*/) { return false; });

  const size_t own = options.rank;
  const auto add = [&](ByteSpan bytes, size_t owner, float factor) {
    IncomingMessage(bytes, bucket.share_of(owner), own, options.threads)
        .add_to({residual_change, factor});
  };
  std::ranges::fill(residual_change, 0.0F);
  const bool is_heard = transcript.voices[own].is_heard;
  if (!is_heard && !bucket.is_sharded()) return;
  for_each_message(transcript.to_all, sizes_to_all(bucket, options.ranks),
                   [&](ByteSpan bytes, size_t rank) {
                     if (rank == own) add(bytes, own, -1);
                   });
  if (!bucket.is_sharded()) return;
  if (is_heard) {
    for_each_message(transcript.to_owners, sizes_to_owners(bucket, own),
                     [&](ByteSpan bytes, size_t owner) { add(bytes, owner, -1); });
  }
  for_each_heard(bucket, transcript, own,
                 [&](ByteSpan bytes, size_t /*rank*/, float factor) { add(bytes, own, factor); });
}

}  // namespace shoestring
