// What a Sync saves. docs/format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "collective/packed_weights.h"
#include "shoestring/sync.h"

namespace shoestring {

struct SyncCounts {
  double budget = 0;
  double credit = 0;  // bytes of the budget that have not been spent
  double earned = 0;  // and those that have, too
  uint64_t steps = 0;
  uint64_t bytes_sent = 0;
  uint64_t next_part = 0;
  std::vector<uint64_t> landing_steps{};  // of the meetings under way, the last parts before that
  bool is_finished = true;
};

struct SyncState {
  SyncCounts counts;
  std::vector<PackedWeights> tensors;
};

Bytes save_state(const SyncCounts& counts, std::span<const PackedWeights> tensors,
                 std::span<const Tensor> layout, const SyncOptions& options);

// Throws as `Sync::load`.
SyncState load_sync_state(ByteSpan saved, std::span<const Tensor> layout,
                          const SyncOptions& options);

}  // namespace shoestring
