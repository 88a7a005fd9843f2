// Assembling a packet from coded tiles.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "packet/packet.h"
#include "shoestring/packet.h"

namespace shoestring {

struct CodedEntry {
  Entry entry;
  std::vector<Bytes> tiles;  // one for each tile; ignored if the entry is tied
  Bytes context{};           // if its codec has one before its tiles
  // A named codec's payload is this head, and so many bytes that are written in place.
  Bytes head{};
  uint64_t reserved = 0;
};

// What these tiles, and any context, add to a packet, compared with empty ones.
uint64_t cost_of(std::span<const Bytes> tiles, ByteSpan context = {});
uint64_t cost_of(const CodedEntry& coded);

// The size of the packet as its entries stand. Which of the codecs of tiles they have does not
// count.
uint64_t packet_size(const Header& header, std::span<CodedEntry* const> entries);

// Frees each tile once it is copied, so that the packet is never in memory twice. `fill` is given
// where each entry's reserved bytes lie.
ByteSpan write_packet(const Header& header, std::span<CodedEntry* const> entries,
                      const PacketAllocator& allocate,
                      const std::function<void(std::span<uint8_t* const>)>& fill);

// For a packet that was written with a stand-in for its `result`.
void set_result(std::span<uint8_t> packet, uint64_t fingerprint);

// For a checkpoint: hands an entry's payload to `emit` piece by piece, and frees it. Its size stays
// behind in `reserved`. `fill` writes the bytes that were reserved before.
void drain_payload(CodedEntry& coded, const std::function<void(ByteSpan)>& emit,
                   const std::function<void(uint8_t*)>& fill = nullptr);

// For a checkpoint's table: all of a packet between its version and its checksum, but the payloads.
void write_section(ByteWriter& out, const Header& header, std::span<CodedEntry* const> entries);

}  // namespace shoestring
