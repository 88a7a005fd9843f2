// From the entries of a bound packet to tiles that are ready to be decoded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "packet/read.h"

namespace shoestring {

struct CodedTile {
  size_t entry;
  size_t index;  // among that entry's tiles
  Tile tile;
  ByteSpan bytes;
};

// Whether a sparse entry has no tiles, or those of the dense tensor that it stands for.
enum class SparseTiles : uint8_t { kNone, kDense };

// Every tile, in order. Decodes what they need, such as factors and indices, into the entries'
// references.
std::vector<CodedTile> open_tiles(Packet& packet, SparseTiles sparse, int threads);

// The two halves of that for one entry, which leave the packet as it is.
Reference open_reference(const Packet& packet, size_t entry);
std::vector<CodedTile> tiles_of(const Packet& packet, size_t entry);

// One entry's values as a dense tensor.
Tensor decode_entry(const Packet& packet, size_t entry, int threads);

uint64_t values_in(std::span<const CodedTile> tiles);

// A bound on the memory that it takes to decode any one of these tiles, and to keep a note of each
// entry and extra of their packet.
uint64_t working_bytes(const Packet& packet, std::span<const CodedTile> tiles);

// Calls `read`, and names the tensor in any CorruptPacket.
void naming(const Entry& entry, const std::function<void()>& read);

// Calls `visit` with each tile's index, on threads and within `naming`.
void for_each_tile(const Packet& packet, std::span<const CodedTile> tiles, int threads,
                   const std::function<void(size_t)>& visit);

}  // namespace shoestring
