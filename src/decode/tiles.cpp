#include "decode/tiles.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "codecs/decode.h"
#include "codecs/lowrank/factors.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

std::shared_ptr<const Positions> positions_of(const Packet& packet, const ReadEntry& entry) {
  const Head& head = entry.head;
  const Tensor& tensor = entry.tensor;
  if (head.selection == Selection::kAll) return nullptr;
  if (head.selection == Selection::kLike) {
    const ReadEntry& owner = packet.entries[head.owner];
    return owner.reference.named ? owner.reference.named->positions : positions_of(packet, owner);
  }
  return std::make_shared<const Positions>(
      entry.codec == CodecId::kSparse
          ? value_positions(tensor.dtype, head.code.read(head.indices, head.count, tensor.size()))
          : head.code.read(head.indices, head.count, count_values(tensor.dtype, tensor.shape)));
}

void open_entry(const Packet& packet, const ReadEntry& entry, Reference& reference) {
  const CodecRow& codec = find_codec(entry.codec);
  if (codec.factored) {
    reference.product =
        decode_factors(entry.factors, Tiling(entry.tensor.dtype, entry.tensor.shape));
  } else if (codec.value_codec != nullptr) {
    reference.named = std::make_shared<const NamedValues>(open_values(
        codec, entry.tensor, entry.head.variant, positions_of(packet, entry), entry.codes));
  }
}

// Entries that borrow indices come second, and tied ones last.
void open_entries(Packet& packet, int threads) {
  uint64_t bytes = 0;
  for (const ReadEntry& entry : packet.entries)
    bytes += entry.factors.size() + entry.head.indices.size();
  for (const bool borrows : {false, true}) {
    parallel_for(packet.entries.size(), borrows ? 1 : threads_for(8 * bytes, threads),
                 [&](size_t i) {
                   ReadEntry& entry = packet.entries[i];
                   if (entry.tied_to || (entry.head.selection == Selection::kLike) != borrows)
                     return;
                   naming(entry, [&] { open_entry(packet, entry, entry.reference); });
                 });
  }
  for (ReadEntry& entry : packet.entries) {
    if (!entry.tied_to) continue;
    entry.reference.product = packet.entries[*entry.tied_to].reference.product;
    entry.reference.named = packet.entries[*entry.tied_to].reference.named;
  }
}

void add_tiles(const Packet& packet, size_t index, std::vector<CodedTile>& tiles) {
  const ReadEntry& entry = packet.entries[index];
  const Tiling tiling(entry.tensor.dtype, entry.tensor.shape);
  ByteReader in(entry.tiles);
  for (size_t i = 0; i < tiling.size(); ++i) {
    const bool has_length = !entry.tiles.empty() && i + 1 < tiling.size();
    tiles.push_back({index, i, tiling[i], has_length ? in.sized() : in.raw(in.remaining())});
  }
}

}  // namespace

std::vector<CodedTile> open_tiles(Packet& packet, SparseTiles sparse, int threads) {
  open_entries(packet, threads);
  std::vector<CodedTile> tiles;
  for (size_t index = 0; index < packet.entries.size(); ++index) {
    if (packet.entries[index].codec != CodecId::kSparse || sparse == SparseTiles::kDense)
      add_tiles(packet, index, tiles);
  }
  return tiles;
}

Reference open_reference(const Packet& packet, size_t entry) {
  const ReadEntry& own = packet.entries[entry];
  Reference reference = own.reference;
  naming(own, [&] { open_entry(packet, own, reference); });
  return reference;
}

std::vector<CodedTile> tiles_of(const Packet& packet, size_t entry) {
  std::vector<CodedTile> tiles;
  add_tiles(packet, entry, tiles);
  return tiles;
}

Tensor decode_entry(const Packet& packet, size_t entry, int threads) {
  const Reference reference = open_reference(packet, entry);
  const std::vector<CodedTile> tiles = tiles_of(packet, entry);
  Tensor tensor = allocate_tensors({{packet.entries[entry].tensor}}).items[0];
  for_each_tile(packet, tiles, threads, [&](size_t i) {
    decode_into(packet.entries[entry].codec, tiles[i].bytes, reference, tiles[i].tile,
                writable(tensor));
  });
  return tensor;
}

uint64_t values_in(std::span<const CodedTile> tiles) {
  uint64_t values = 0;
  for (const CodedTile& coded : tiles) values += coded.tile.count;
  return values;
}

uint64_t working_bytes(const Packet& packet, std::span<const CodedTile> tiles) {
  constexpr uint64_t kForAValue = 32;
  constexpr uint64_t kForANote = 1024;
  uint64_t nbytes = 0;
  for (const CodedTile& coded : tiles) nbytes = std::max(nbytes, kForAValue * coded.tile.count);
  for (const ReadEntry& entry : packet.entries)
    nbytes += kForANote + (4 * entry.tensor.name.size());
  for (const auto& [name, extra] : packet.header.extras) {
    const auto* list = std::get_if<std::vector<Scalar>>(&extra);
    nbytes += kForANote + (4 * name.size()) + (list != nullptr ? list->size() * sizeof(double) : 0);
  }
  return nbytes + (kForANote * tiles.size()) + (1 << 20);
}

void naming(const Entry& entry, const std::function<void()>& read) {
  try {
    read();
  } catch (const CorruptPacket& error) {
    throw CorruptPacket("tensor " + quote(entry.tensor.name) + " cannot be read: " + error.what());
  }
}

void for_each_tile(const Packet& packet, std::span<const CodedTile> tiles, int threads,
                   const std::function<void(size_t)>& visit) {
  parallel_for(tiles.size(), threads_for(values_in(tiles), threads), [&](size_t index) {
    naming(packet.entries[tiles[index].entry], [&] { visit(index); });
  });
}

}  // namespace shoestring
