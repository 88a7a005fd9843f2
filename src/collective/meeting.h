// One exchange of one of Sync's parts, from its packing to its landing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "collective/gauge.h"
#include "collective/packed_weights.h"
#include "collective/parts.h"
#include "collective/round.h"

namespace shoestring {

// What a rank tells all others besides its packet.
struct Trailer {
  bool is_closing = false;
  double credit = 0;  // bytes of the budget that it has not spent
};

// It reads the residuals when it packs, so its part's must not change until it has landed. Between
// the two it holds only the messages.
class PartMeeting final : public Sync::Meeting {
 public:
  struct Setting {
    std::shared_ptr<const SyncPlan> plan;
    std::shared_ptr<std::vector<PackedWeights>> tensors;
    AllReduceOptions options;
  };

  // `updates` has the energy of each slab's update, or NaN.
  PartMeeting(Setting setting, size_t part, std::vector<double> updates, Trailer own);

  size_t part() const override { return part_; }
  void exchange(const AllToAll& transport) override;

  // Throws as `replay` does, and then changes nothing.
  void land(Sync::Weights weights, Gauge& gauge) const;

  // Closing if all ranks are, with the largest credit. Only after `exchange`.
  const Trailer& consensus() const { return consensus_; }
  uint64_t bytes_sent() const;

 private:
  Bytes send_with_trailers(const AllToAll& transport, ByteSpan outgoing,
                           std::span<const uint64_t> sent, std::span<const uint64_t> received);

  Setting setting_;
  size_t part_;
  std::vector<double> updates_;
  std::vector<double> offered_;
  Trailer own_;
  Trailer consensus_;
  std::optional<Transcript> transcript_;
};

}  // namespace shoestring
