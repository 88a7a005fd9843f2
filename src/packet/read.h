// The one door through which a packet's bytes come in. Codecs check the inside of each tile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "codecs/named/payload.h"
#include "codecs/tiling.h"
#include "codecs/update.h"
#include "packet/packet.h"

namespace shoestring {

struct ReadEntry : Entry {
  ByteSpan factors{};
  ByteSpan tiles{};
  Head head{};  // for a named codec, with the rest of the payload in `codes`
  ByteSpan codes{};
  uint64_t nbytes = 0;  // with its header
  Reference reference{};
};

// Views the packet's bytes and the base, which must outlive it.
struct Packet {
  Header header;
  std::vector<ReadEntry> entries;
};

// Entries with a twin in the base have no name, dtype or shape until the packet is bound.
// Throws CorruptPacket and Unsupported.
Packet read_packet(ByteSpan bytes);

// Gives a packet its base, or throws WrongBase. Does nothing to a packet that needs none.
void bind_base(Packet& packet, const Base* base);

// Gives a packet with a base the names, dtypes and shapes of its entries, and nothing else.
void describe_entries(Packet& packet, const std::function<const Tensor&(size_t entry)>& tensor_of);

struct CodedTile {
  size_t entry;
  size_t index;  // among that entry's tiles
  Tile tile;
  ByteSpan bytes;
};

// Whether a sparse entry has no tiles, or those of the dense tensor that it stands for.
enum class SparseTiles : uint8_t { kNone, kDense };

// Every tile of a bound packet, in order. Decodes what they need, such as factors and indices, into
// the entries' references.
std::vector<CodedTile> open_tiles(Packet& packet, SparseTiles sparse, int threads);

uint64_t values_in(std::span<const CodedTile> tiles);

// Calls `read`, and names the tensor in any CorruptPacket.
void naming(const Entry& entry, const std::function<void()>& read);

// Calls `visit` with each tile's index, on threads and within `naming`.
void for_each_tile(const Packet& packet, std::span<const CodedTile> tiles, int threads,
                   const std::function<void(size_t)>& visit);

}  // namespace shoestring
