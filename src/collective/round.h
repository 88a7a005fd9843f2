// One rank's part in one exchange of a bucket: the engine under AllReduce and Sync.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/magnitudes.h"
#include "collective/message.h"
#include "collective/shares.h"

namespace shoestring {

// The messages that a rank has seen in a round, each list end to end in the order of the ranks.
struct Transcript {
  Bytes to_owners{};  // only if the bucket is sharded
  Bytes to_this_owner{};
  Bytes to_all{};
};

// All arguments must outlive it.
class Round {
 public:
  // `values` has the update plus the residual.
  Round(const Bucket& bucket, const AllReduceOptions& options, std::span<float> values,
        Magnitudes magnitudes);

  // Has the rank say that it has a NaN or an infinity, and send no values.
  void refuse() { is_finite_ = false; }

  // Packs, sends and receives. It throws only what the transport does, or if that gives a wrong
  // number of bytes.
  const Transcript& exchange(const AllToAll& transport);

  // Then gives, for each tensor, the energy of the values that this rank's packets were made from.
  // Those of an owner's share include what the others have sent to it.
  std::span<const double> offered() const { return offered_; }

  // Then writes the mean times up to `gain`, and leaves the next residual in the values. Throws
  // NonFinite and Error on every rank alike, and CorruptPacket.
  void finish(double gain, std::span<float> mean);

 private:
  void sum_own_share(const AllToAll& transport);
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
// Throws the same.
void replay(const Bucket& bucket, const AllReduceOptions& options, const Transcript& transcript,
            double gain, std::span<float> mean, std::span<float> residual_change);

}  // namespace shoestring
