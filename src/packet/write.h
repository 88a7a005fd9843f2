// Assembling a packet from coded tiles.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "packet/packet.h"
#include "shoestring/packet.h"

namespace shoestring {

struct CodedEntry {
  Entry entry;
  std::vector<Bytes> tiles;  // one for each tile; ignored if the entry is tied
  Bytes factors{};           // if its codec has them
};

// What these tiles, and any factors, add to a packet, compared with empty ones.
uint64_t cost_of(std::span<const Bytes> tiles, ByteSpan factors = {});
inline uint64_t cost_of(const CodedEntry& coded) { return cost_of(coded.tiles, coded.factors); }

// The size of the packet as its entries stand. It does not depend on their codecs.
uint64_t packet_size(const Header& header, std::span<CodedEntry* const> entries);

// Frees each tile once it is copied, so that the packet is never in memory twice.
ByteSpan write_packet(const Header& header, std::span<CodedEntry* const> entries,
                      const PacketAllocator& allocate);

}  // namespace shoestring
