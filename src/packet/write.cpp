#include "packet/write.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/memory.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Every tile but the last has its length in front. If all are empty, they take no bytes.
uint64_t size_of(std::span<const Bytes> tiles) {
  if (std::ranges::all_of(tiles, &Bytes::empty)) return 0;
  uint64_t size = 0;
  for (const Bytes& tile : tiles) size += varint_size(tile.size()) + tile.size();
  return size - varint_size(tiles.back().size());
}

uint64_t payload_size(std::span<const Bytes> tiles, ByteSpan factors) {
  return size_of(tiles) + (factors.empty() ? 0 : varint_size(factors.size()) + factors.size());
}

uint64_t payload_size(const CodedEntry& coded) {
  return coded.head.size() + coded.reserved + payload_size(coded.tiles, coded.factors);
}

uint64_t cost_of_payload(uint64_t size) { return size + varint_size(size) - varint_size(0); }

void write_header(ByteWriter& out, const Header& header) {
  kPacketEnvelope.begin(out);
  out.byte((header.base ? Header::kHasBase : 0) | (header.is_list ? Header::kIsList : 0) |
           (header.manifest.empty() ? 0 : Header::kHasManifest));
  if (header.base) {
    out.fixed(header.base->fingerprint);
    out.fixed(header.base->layout);
  }
  write_extras(out, header.extras);
  if (!header.manifest.empty()) out.sized(header.manifest);
}

void write_entry(ByteWriter& out, const Header& header, const Entry& entry, NameCode& names) {
  if (header.base) out.varint(entry.slot ? *entry.slot + 1 : 0);
  if (!entry.slot) {
    if (!header.is_list) names.write(out, entry.tensor.name);
    write_layout(out, entry.tensor);
  }
  const uint64_t codec = entry.tied_to ? 0 : static_cast<uint64_t>(entry.codec);
  out.varint((codec << Entry::kCodecShift) | (entry.nonnegative ? Entry::kNonnegative : 0) |
             static_cast<uint64_t>(entry.role));
}

// Hands `emit` each piece of the packet in order, up to the checksum. `reserve` gets each entry's
// index where its reserved bytes come, and `prepare` before the entry is first looked at.
template <class Emit, class Reserve>
void walk(const Header& header, std::span<CodedEntry* const> entries, const Emit& emit,
          const Reserve& reserve, const std::function<void(size_t)>& prepare = nullptr) {
  ByteWriter framing;
  const auto flush = [&] {
    Bytes bytes = framing.take();
    emit(bytes);
  };
  write_header(framing, header);
  framing.varint(entries.size());
  NameCode names;
  for (size_t index = 0; index < entries.size(); ++index) {
    if (prepare) prepare(index);
    CodedEntry* coded = entries[index];
    write_entry(framing, header, coded->entry, names);
    if (coded->entry.tied_to) {
      framing.varint(*coded->entry.tied_to);
      continue;
    }
    framing.varint(payload_size(*coded));
    if (!coded->head.empty() || coded->reserved != 0) {
      flush();
      emit(coded->head);
      reserve(index);
    }
    if (!coded->factors.empty()) {
      framing.varint(coded->factors.size());
      flush();
      emit(coded->factors);
    }
    if (size_of(coded->tiles) == 0) continue;
    for (Bytes& tile : coded->tiles) {
      if (&tile != &coded->tiles.back()) framing.varint(tile.size());
      flush();
      emit(tile);
    }
  }
  flush();
}

}  // namespace

uint64_t cost_of(std::span<const Bytes> tiles, ByteSpan factors) {
  return cost_of_payload(payload_size(tiles, factors));
}

uint64_t cost_of(const CodedEntry& coded) { return cost_of_payload(payload_size(coded)); }

uint64_t packet_size(const Header& header, std::span<CodedEntry* const> entries) {
  uint64_t size = kChecksumSize;
  walk(
      header, entries, [&](const Bytes& piece) { size += piece.size(); },
      [&](size_t index) { size += entries[index]->reserved; });
  return size;
}

ByteSpan write_packet(const Header& header, std::span<CodedEntry* const> entries,
                      const PacketAllocator& allocate,
                      const std::function<void(std::span<uint8_t* const>)>& fill) {
  const uint64_t size = packet_size(header, entries);
  const std::span<uint8_t> packet = allocate(size);
  if (packet.size() != size)
    throw Error("the allocator must return as many bytes as it is asked for");
  prefer_huge_pages(packet.data(), packet.size());
  uint8_t* next = packet.data();
  std::vector<uint8_t*> rooms(entries.size());
  walk(
      header, entries,
      [&](Bytes& piece) {
        next = std::ranges::copy(piece, next).out;
        release(piece);
      },
      [&](size_t index) { rooms[index] = std::exchange(next, next + entries[index]->reserved); });
  fill(rooms);
  seal(packet);
  return packet;
}

void stream_packet(const Header& header, std::span<CodedEntry* const> entries,
                   const PacketWriter& write, const std::function<void(size_t)>& prepare,
                   const std::function<void(size_t, uint8_t*)>& fill) {
  Hasher checksum;
  size_t reached = 0;
  const auto emit = [&](Bytes& piece) {
    checksum.add(piece.data(), piece.size());
    if (!piece.empty()) write(piece, reached);
    release(piece);
  };
  const auto reserve = [&](size_t index) {
    Bytes room(entries[index]->reserved);
    if (!room.empty()) fill(index, room.data());
    emit(room);
  };
  walk(header, entries, emit, reserve, [&](size_t index) { prepare(reached = index); });
  ByteWriter end;
  end.fixed(checksum.digest());
  write(end.bytes(), entries.size());
}

}  // namespace shoestring
