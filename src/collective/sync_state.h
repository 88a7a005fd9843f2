// What a Sync saves. docs/format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "collective/packed_weights.h"
#include "collective/trailer.h"
#include "shoestring/sync.h"

namespace shoestring {

// A meeting that is under way.
struct Flight {
  double landing = 0;  // by the clock
  Trailer own{};
};

// Of the updates of one part.
struct PartSizes {
  SizeHistory history{};
  float unreported = 0;  // of one that has joined the residual outside a meeting
};

struct SyncCounts {
  double budget = 0;
  double credit = 0;  // bytes of the budget that have not been spent
  double earned = 0;  // the budgets of all steps so far
  double debt = 0;    // bytes that the caller has sent, and the credit has not covered
  double clock = 0;   // in steps of the fastest rank
  uint64_t steps = 0;
  uint64_t bytes_sent = 0;
  uint64_t meetings = 0;  // that have begun among these ranks
  uint64_t left_out = 0;
  uint64_t next_part = 0;
  std::vector<Flight> flights{};  // oldest first; the last is of the part before `next_part`
  std::vector<PartSizes> sizes{};
  bool is_finished = true;
};

struct SyncState {
  SyncCounts counts;
  std::vector<ByteSpan> leads;  // for each tensor, in the saved bytes
};

Bytes save_state(const SyncCounts& counts, std::span<const PackedWeights> tensors,
                 std::span<const Tensor> layout, const SyncOptions& options);

// Throws as `Sync::load`.
SyncState load_sync_state(ByteSpan saved, std::span<const Tensor> layout,
                          const SyncOptions& options);

}  // namespace shoestring
