#include "packet/write.h"

#include <algorithm>
#include <utility>

#include "base/memory.h"
#include "base/overlap.h"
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

uint64_t payload_size(std::span<const Bytes> tiles, ByteSpan context) {
  return size_of(tiles) + (context.empty() ? 0 : varint_size(context.size()) + context.size());
}

uint64_t payload_size(const CodedEntry& coded) {
  return coded.head.size() + coded.reserved + payload_size(coded.tiles, coded.context);
}

uint64_t cost_of_payload(uint64_t size) { return size + varint_size(size) - varint_size(0); }

void write_header(ByteWriter& out, const Header& header, bool has_features) {
  out.byte((header.base ? Header::kHasBase : 0) | (header.is_list ? Header::kIsList : 0) |
           (header.manifest.empty() ? 0 : Header::kHasManifest) |
           (header.ties.empty() ? 0 : Header::kHasTies) |
           (has_features ? Header::kHasFeatures : 0) |
           (header.outline.empty() ? 0 : Header::kHasOutline) |
           (header.result ? Header::kHasResult : 0));
  if (header.result) out.fixed(*header.result);
  if (header.base) {
    out.fixed(header.base->fingerprint);
    out.fixed(header.base->layout);
  }
  NameCode names;
  if (!header.ties.empty()) out.varint(header.ties.size());
  for (const std::vector<std::string>& group : header.ties) {
    out.varint(group.size());
    for (const std::string& name : group) names.write(out, name);
  }
  if (!header.outline.empty()) out.varint(header.outline.size());
  for (const auto& [tensor, digest] : header.outline) {
    names.write(out, tensor.name);
    write_layout(out, tensor);
    out.fixed(digest);
  }
  write_extras(out, header.extras);
  if (!header.manifest.empty()) out.sized(header.manifest);
}

uint8_t features_of(const Entry& entry) {
  return static_cast<uint8_t>(
      (entry.has_own_name ? Entry::kHasOwnName : 0) | (entry.whole_shape ? Entry::kIsResized : 0) |
      (entry.is_rim ? Entry::kIsRim : 0) | (entry.domain.ignores_base ? Entry::kIgnoresBase : 0) |
      (entry.domain.log_offset ? Entry::kIsLogarithmic : 0) | (entry.wave << Entry::kWaveShift));
}

void write_entry(ByteWriter& out, const Header& header, const Entry& entry, NameCode& names) {
  if (!entry.is_rim) {
    if (header.base) out.varint(entry.slot ? *entry.slot + 1 : 0);
    if (entry.has_own_name || (!entry.slot && !header.is_list)) names.write(out, entry.tensor.name);
    if (entry.whole_shape || !entry.slot) write_layout(out, entry.whole());
  }
  if (entry.domain.log_offset) out.fixed(*entry.domain.log_offset);
  const uint64_t codec = entry.tied_to ? 0 : static_cast<uint64_t>(entry.codec);
  out.varint((codec << Entry::kCodecShift) | (entry.nonnegative ? Entry::kNonnegative : 0) |
             static_cast<uint64_t>(entry.role));
}

// Writes the header and each entry's own, and calls `payload` with the index where each is due.
template <class Payload>
void walk_entries(ByteWriter& out, const Header& header, std::span<CodedEntry* const> entries,
                  const Payload& payload) {
  const bool has_features =
      header.is_in_checkpoint || std::ranges::any_of(entries, [](const CodedEntry* coded) {
        return features_of(coded->entry) != 0;
      });
  write_header(out, header, has_features);
  out.varint(entries.size());
  NameCode names;
  for (size_t index = 0; index < entries.size(); ++index) {
    const Entry& entry = entries[index]->entry;
    if (has_features) out.byte(features_of(entry));
    write_entry(out, header, entry, names);
    out.varint(entry.tied_to ? *entry.tied_to : payload_size(*entries[index]));
    if (!entry.tied_to) payload(index);
  }
}

// Hands `emit` each piece of a payload, and calls `reserve` where its reserved bytes come. Lengths
// wait in `framing` for the next piece.
template <class Emit, class Reserve>
void walk_payload(CodedEntry& coded, ByteWriter& framing, const Emit& emit,
                  const Reserve& reserve) {
  const auto put = [&](Bytes& piece) {
    Bytes lengths = framing.take();
    emit(lengths);
    emit(piece);
  };
  if (!coded.head.empty() || coded.reserved != 0) {
    put(coded.head);
    reserve();
  }
  if (!coded.context.empty()) {
    framing.varint(coded.context.size());
    put(coded.context);
  }
  if (size_of(coded.tiles) == 0) return;
  for (Bytes& tile : coded.tiles) {
    if (&tile != &coded.tiles.back()) framing.varint(tile.size());
    put(tile);
  }
}

// Hands `emit` each piece of the packet in order, up to the checksum. `reserve` gets each entry's
// index where its reserved bytes come.
template <class Emit, class Reserve>
void walk(const Header& header, std::span<CodedEntry* const> entries, const Emit& emit,
          const Reserve& reserve) {
  ByteWriter framing;
  kPacketEnvelope.begin(framing);
  walk_entries(framing, header, entries, [&](size_t index) {
    walk_payload(*entries[index], framing, emit, [&] { reserve(index); });
  });
  Bytes rest = framing.take();
  emit(rest);
}

}  // namespace

Header header_for(const Tensors& tensors, const IndexedBase* base) {
  Header header{.is_list = tensors.is_list};
  if (base == nullptr) return header;
  header.base = base->id();
  if (tensors.is_list) return header;

  // Ties are named for a receiver whose base has one name for them, as a saved model does. Small
  // tensors that are equal but lie apart are more likely copies, and their names would add up.
  uint64_t nbytes = 0;
  for (const Tensor& tensor : base->tensors().items) nbytes += tensor.nbytes();
  for (const std::vector<size_t>& group : base->ties()) {
    const Tensor& first = (*base)[group[0]];
    if (!is_same_view(first, (*base)[group[1]]) && first.nbytes() < nbytes / 64) continue;
    std::vector<std::string>& names = header.ties.emplace_back();
    for (const size_t slot : group) names.push_back((*base)[slot].name);
  }
  return header;
}

uint64_t cost_of(std::span<const Bytes> tiles, ByteSpan context) {
  return cost_of_payload(payload_size(tiles, context));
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

void set_result(std::span<uint8_t> packet, uint64_t fingerprint) {
  constexpr size_t kPlace = 6;  // after the magic, the version and the flags
  store(fingerprint, &packet[kPlace]);
  seal(packet);
}

void drain_payload(CodedEntry& coded, const std::function<void(ByteSpan)>& emit,
                   const std::function<void(uint8_t*)>& fill) {
  const uint64_t size = payload_size(coded);
  const auto hand_over = [&](Bytes& piece) {
    emit(piece);
    piece = Bytes();
  };
  ByteWriter framing;
  walk_payload(coded, framing, hand_over, [&] {
    Bytes room(coded.reserved);
    if (!room.empty()) fill(room.data());
    hand_over(room);
  });
  coded.reserved = size;
}

void write_section(ByteWriter& out, const Header& header, std::span<CodedEntry* const> entries) {
  walk_entries(out, header, entries, [](size_t /*index*/) {});
}

}  // namespace shoestring
