// One rank's part in one exchange of a bucket: the engine under AllReduce and Sync.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/magnitudes.h"
#include "collective/message.h"
#include "collective/shares.h"
#include "shoestring/voices.h"

namespace shoestring {

// The messages that a rank has seen in a round, each list end to end in the order of the ranks.
struct Transcript {
  Bytes to_owners{};  // only if the bucket is sharded
  Bytes to_this_owner{};
  Bytes to_all{};
  std::vector<Voice> voices{};
};

// All arguments must outlive it.
class Round {
 public:
  // `values` has the update plus the residual.
  Round(const Bucket& bucket, const AllReduceOptions& options, std::span<float> values,
        Magnitudes magnitudes);

  using Weigh = std::function<std::vector<Voice>()>;

  // Packs, sends and receives. It throws only what the transport does, or if that gives a wrong
  // number of bytes. `weigh` is called after the first use of the transport. Without it, all ranks
  // count alike.
  const Transcript& exchange(const AllToAll& transport, const Weigh& weigh = {});

  // Then gives, for each tensor, the energy of the values that this rank's packets were made from.
  // Those of an owner's share include what the others have sent to it.
  std::span<const double> offered() const { return offered_; }

  // Then writes the mean times up to `gain`, and leaves the next residual in the values. Throws
  // NonFinite and Error on every rank alike, and CorruptPacket.
  void finish(double gain, std::span<float> mean);

 private:
  void send_to_owners(const AllToAll& transport);
  void sum_own_share();
  void spread(const AllToAll& transport);

  bool is_sound() const { return is_finite_ && !failure_; }
  template <class Work>
  void guarded(const Work& work);
  OutgoingMessage& pack(size_t share, std::optional<OutgoingMessage>& message);
  Bytes bytes_of(const std::optional<OutgoingMessage>& message, size_t share) const;

  const Bucket& bucket_;
  const AllReduceOptions& options_;
  std::span<float> values_;
  Magnitudes magnitudes_;
  std::vector<double> offered_;
  std::optional<OutgoingMessage> own_;  // the one that goes to all
  Transcript transcript_;
  bool is_finite_ = true;
  std::optional<std::string> failure_;
};

// For a rank that has not kept its Round. Writes the mean as `Round::finish` would, and what the
// round has added to this rank's residual, which is mostly the negative of what it has sent.
// If this rank is not heard, that is all of its next residual. Throws the same.
void replay(const Bucket& bucket, const AllReduceOptions& options, const Transcript& transcript,
            double gain, std::span<float> mean, std::span<float> residual_change);

}  // namespace shoestring
