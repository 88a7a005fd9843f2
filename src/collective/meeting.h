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
#include "collective/trailer.h"

namespace shoestring {

enum class Landing : uint8_t {
  kHeard,
  kLeftOut,  // This rank's update has not counted, and its residual is dropped.
  kAllIdle,  // No rank has taken a step, so nothing has changed.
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

  // `updates` has the energy of each slab's update.
  PartMeeting(Setting setting, size_t part, std::vector<double> updates, Trailer own);

  size_t part() const override { return part_; }
  bool is_finite() const override;
  void exchange(const AllToAll& transport) override;

  // Throws Error, and as `replay` does, and then changes nothing.
  Landing land(Sync::Weights weights, Gauge& gauge) const;

  const Trailer& own() const { return own_; }
  // Every rank's. Only after `exchange`.
  std::span<const Trailer> trailers() const { return trailers_; }
  uint64_t bytes_sent() const;

 private:
  Setting setting_;
  size_t part_;
  std::vector<double> updates_;
  std::vector<double> offered_;
  Trailer own_;
  std::vector<Trailer> trailers_;
  std::optional<Transcript> transcript_;
};

}  // namespace shoestring
