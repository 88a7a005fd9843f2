// Everything that a Publisher remembers, and its saved form.
#pragma once

#include <cstdint>
#include <deque>

#include "shoestring/extras.h"
#include "stream/sender_state.h"

namespace shoestring {

struct Patch {
  uint64_t base;  // its fingerprint
  Bytes packet;
};

struct PublisherState {
  // The options, and a residual for each of the replica's tensors, in their order. No receipts.
  SenderState sender;
  bool error_feedback = false;
  uint64_t most_patches = 0;
  bool casts = false;
  Tensors replica{};            // from `allocate_tensors`
  std::vector<size_t> ties{};   // for each tensor, the first that was the same view in `initial`
  Extras extras{};              // of the latest patch
  std::deque<Patch> history{};  // the oldest first
};

Bytes save_state(const PublisherState& state);

// Takes untrusted bytes, and throws CorruptPacket and Unsupported.
PublisherState load_publisher_state(ByteSpan saved);

}  // namespace shoestring
