// Checking every tile of a packet before any of them changes the reader's state.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/memory.h"
#include "decode/decoder.h"

namespace shoestring {

// Room for the scattered changes of one packet. It may be kept from one packet to the next.
class ChangeArena {
 public:
  // Empties it, and gives it at least this size.
  void reset(size_t nbytes);

  // Aligned for any value, or nullptr if it is full. Threads may call this at once.
  uint8_t* take(size_t nbytes);

 private:
  Buffer<uint8_t> memory_;
  size_t capacity_ = 0;
  std::atomic<size_t> used_ = 0;
};

// What the reader will do with the values.
enum class Use : uint8_t {
  kOverwrite,
  kAddDifferences,  // so those must be finite, and each change keeps its `base`
};

// What checking has kept of a tile: its scattered changes, if it is the base but for those and the
// arena had room. That spares a sparse packet a second decoding. Any other tile is decoded again.
using KeptChanges = std::optional<std::vector<Changes>>;

// Decodes the tiles and writes to the arena alone. Throws CorruptPacket, Unsupported and NonFinite.
std::vector<KeptChanges> check_tiles(const Decoder& decoder, std::span<const CodedTile> tiles,
                                     Use use, ChangeArena& arena);

}  // namespace shoestring
