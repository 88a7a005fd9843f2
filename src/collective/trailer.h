// What a rank of Sync tells all others besides its packet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "shoestring/all_reduce.h"
#include "shoestring/voices.h"

namespace shoestring {

struct Trailer {
  uint8_t number = 0;  // of the meeting, modulo 256
  bool is_closing = false;
  bool is_idle = false;  // It has taken no step since the ranks last finished.
  double credit = 0;     // bytes of the budget that it has not spent
  Report report{};
};

inline constexpr size_t kTrailerSize = 2 + sizeof(double) + (2 * sizeof(float));

void write_trailer(ByteWriter& out, const Trailer& trailer);
// Throws CorruptPacket.
Trailer read_trailer(ByteReader& in);

// Has `own` follow each message, and appends those that come in to `all`.
AllToAll with_trailers(const AllToAll& transport, const Trailer& own, std::vector<Trailer>& all);

}  // namespace shoestring
