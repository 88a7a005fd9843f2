// One rank's message to another: a packet of a share, or why there is none, padded to a known size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "collective/shares.h"
#include "stream/in_place.h"

namespace shoestring {

// The first byte. The content follows, after its length.
enum class MessageKind : uint8_t { kPacket = 0, kNonFinite = 1, kFailure = 2 };

// For a rank that has no packet. The cause is cut to fit.
Bytes write_refusal(MessageKind kind, std::string_view cause, size_t size);

// Where decoded values go: each is added to its place in the bucket, times a factor.
struct Sums {
  std::span<float> bucket;
  float factor;
  std::span<uint8_t> senders{};  // if given, each counts up for a value that is not 0
};

// A share of this rank's values, packed with error feedback.
class OutgoingMessage {
 public:
  // See magnitudes.h. Neighbouring moves of one magnitude travel as one vector. The values must
  // outlive this. Throws NonFinite and Error.
  OutgoingMessage(const Share& share, std::span<float> values, std::span<const double> magnitudes,
                  const AllReduceOptions& options);

  const Bytes& bytes() const { return bytes_; }

  // Takes what it carries out of the values, and adds that to `sums` if they are given. Call it
  // once.
  void subtract(std::optional<Sums> sums = {});

 private:
  PackOptions options_;
  std::vector<size_t> offsets_;  // of each tensor in the bucket
  Tensors tensors_;
  std::optional<InPlaceFeedback> feedback_;  // none if there is nothing to send
  Bytes bytes_;
};

// Another rank's message. Its bytes must outlive it.
class IncomingMessage {
 public:
  // Throws CorruptPacket, and Error with the cause if `rank` has failed.
  IncomingMessage(ByteSpan bytes, const Share& share, size_t rank, int threads);

  bool is_finite() const { return is_finite_; }
  // The indices of the share's pieces that it holds.
  std::span<const size_t> pieces() const { return pieces_; }

  // Throws CorruptPacket, after which the sums are of no use.
  void add_to(Sums sums) const;

 private:
  bool is_finite_ = true;
  std::optional<Decoder> decoder_;
  std::vector<size_t> pieces_;
  std::vector<size_t> offsets_;  // of each entry in the bucket
};

}  // namespace shoestring
