#include "packet/read.h"

#include <string>
#include <unordered_set>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "base/text.h"
#include "codecs/lowrank/factors.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

Header read_header(ByteReader& in) {
  const uint8_t flags = in.byte();
  if (flags > (Header::kHasBase | Header::kIsList | Header::kHasManifest))
    throw_newer("packet flags " + std::to_string(flags));
  Header header{.is_list = (flags & Header::kIsList) != 0};
  if ((flags & Header::kHasBase) != 0) header.base = {in.fixed<uint64_t>(), in.fixed<uint16_t>()};
  header.extras = read_extras(in);
  if ((flags & Header::kHasManifest) != 0) header.manifest = in.sized();
  return header;
}

ReadEntry read_entry(ByteReader& in, const Packet& packet, NameCode& names) {
  const size_t remaining = in.remaining();
  ReadEntry entry;
  if (const uint64_t twin = packet.header.base ? in.varint() : 0; twin != 0) {
    entry.slot = twin - 1;
  } else {
    entry.tensor.name =
        packet.header.is_list ? std::to_string(packet.entries.size()) : names.read(in);
    read_layout(in, entry.tensor);
  }
  const uint64_t descriptor = in.varint();
  entry.role = read_role(descriptor % Entry::kNonnegative);
  entry.nonnegative = (descriptor & Entry::kNonnegative) != 0;

  if (const uint64_t codec = descriptor >> Entry::kCodecShift; codec != 0) {
    entry.codec = find_codec(codec).id;
    ByteReader payload(in.sized());
    if (find_codec(codec).factored) entry.factors = payload.sized();
    const bool is_named = find_codec(codec).value_codec != nullptr;
    if (is_named) entry.head = read_head(payload);
    (is_named ? entry.codes : entry.tiles) = payload.raw(payload.remaining());
  } else {
    const uint64_t source = in.varint();
    if (source >= packet.entries.size()) throw_malformed("an entry is tied to a later one");
    entry.tied_to = source;
    entry.codec = packet.entries[source].codec;
    entry.factors = packet.entries[source].factors;
    entry.tiles = packet.entries[source].tiles;
    entry.head = packet.entries[source].head;
  }
  entry.nbytes = remaining - in.remaining();
  return entry;
}

// The checks that need names, dtypes and shapes.
void complete(Packet& packet) {
  std::unordered_set<std::string_view, NameHash> names;
  for (ReadEntry& entry : packet.entries) {
    const Tensor& tensor = entry.tensor;
    const auto refuse = [&](const char* why) {
      throw_malformed("tensor " + quote(tensor.name) + " " + why);
    };
    entry.reference.dtype = value_type(tensor.dtype);
    entry.reference.nonnegative = entry.nonnegative;
    if (!names.insert(tensor.name).second) refuse("comes twice");
    if (find_codec(entry.codec).lossy && !is_float(entry.reference.dtype)) {
      refuse("has a codec that is for floating-point values");
    }
    if (tensor.size() == 0 && (!entry.tiles.empty() || find_codec(entry.codec).factored)) {
      refuse("is empty, but has values");
    }
    if (entry.codec == CodecId::kSparse &&
        (entry.tied_to || entry.head.selection != Selection::kIndices)) {
      refuse("is sparse, but has no indices of its own");
    }
    if (entry.head.selection == Selection::kLike) {
      const ReadEntry* owner =
          entry.head.owner < packet.entries.size() ? &packet.entries[entry.head.owner] : nullptr;
      if (owner == nullptr || !owner->head.has_indices() || owner->tied_to ||
          owner->codec == CodecId::kSparse ||
          count_values(owner->tensor.dtype, owner->tensor.shape) !=
              count_values(tensor.dtype, tensor.shape)) {
        refuse("takes its indices from an entry that has none for it");
      }
    }
    if (entry.tied_to) {
      const Tensor& source = packet.entries[*entry.tied_to].tensor;
      if (source.dtype != tensor.dtype || source.shape != tensor.shape) {
        refuse("is tied to one of another dtype or shape");
      }
    }
  }
}

std::shared_ptr<const Positions> positions_of(const Packet& packet, const ReadEntry& entry) {
  const Head& head = entry.head;
  const Tensor& tensor = entry.tensor;
  if (head.selection == Selection::kAll) return nullptr;
  if (head.selection == Selection::kLike)
    return packet.entries[head.owner].reference.named->positions;
  return std::make_shared<const Positions>(
      entry.codec == CodecId::kSparse
          ? value_positions(tensor.dtype, head.code.read(head.indices, head.count, tensor.size()))
          : head.code.read(head.indices, head.count, count_values(tensor.dtype, tensor.shape)));
}

void open_entry(const Packet& packet, ReadEntry& entry) {
  const CodecRow& codec = find_codec(entry.codec);
  if (codec.factored) {
    entry.reference.product =
        decode_factors(entry.factors, Tiling(entry.tensor.dtype, entry.tensor.shape));
  } else if (codec.value_codec != nullptr) {
    entry.reference.named = std::make_shared<const NamedValues>(open_values(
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
                   naming(entry, [&] { open_entry(packet, entry); });
                 });
  }
  for (ReadEntry& entry : packet.entries) {
    if (!entry.tied_to) continue;
    entry.reference.product = packet.entries[*entry.tied_to].reference.product;
    entry.reference.named = packet.entries[*entry.tied_to].reference.named;
  }
}

}  // namespace

Packet read_packet(ByteSpan bytes) {
  ByteReader in = kPacketEnvelope.open(bytes);
  Packet packet{read_header(in), {}};
  NameCode names;
  for (size_t left = read_tensor_count(in); left > 0; --left) {
    packet.entries.push_back(read_entry(in, packet, names));
  }
  in.expect_end();
  if (!packet.header.base) complete(packet);
  return packet;
}

void describe_entries(Packet& packet, const std::function<const Tensor&(size_t)>& tensor_of) {
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    const Tensor& tensor = tensor_of(i);
    packet.entries[i].tensor = {tensor.name, tensor.dtype, tensor.shape};
  }
  complete(packet);
}

void bind_base(Packet& packet, const Base* base) {
  const std::optional<BaseId>& wanted = packet.header.base;
  if (!wanted) return;
  const std::string hint = "give the base that it was packed against, whose fingerprint is " +
                           describe_fingerprint(wanted->fingerprint);
  if (!base) throw WrongBase("the packet holds differences and needs a base; " + hint);
  if (base->id() != *wanted) {
    const bool same_layout = base->id().layout == wanted->layout;
    throw WrongBase(std::string("wrong base: its ") +
                    (same_layout ? "values" : "names, dtypes or shapes") +
                    " are not those that the packet expects; " + hint);
  }
  if (packet.header.is_list != base->tensors().is_list) throw_malformed("a list has a named base");

  for (ReadEntry& entry : packet.entries) {
    if (!entry.slot) continue;
    if (*entry.slot >= base->size()) throw_malformed("an entry refers to no tensor of the base");
    const Tensor& twin = (*base)[*entry.slot];
    entry.tensor = {twin.name, twin.dtype, twin.shape};
    entry.reference.base = Values(twin);
  }
  complete(packet);
}

std::vector<CodedTile> open_tiles(Packet& packet, SparseTiles sparse, int threads) {
  open_entries(packet, threads);
  std::vector<CodedTile> tiles;
  for (size_t index = 0; index < packet.entries.size(); ++index) {
    const ReadEntry& entry = packet.entries[index];
    if (entry.codec == CodecId::kSparse && sparse == SparseTiles::kNone) continue;
    const Tiling tiling(entry.tensor.dtype, entry.tensor.shape);
    ByteReader in(entry.tiles);
    for (size_t i = 0; i < tiling.size(); ++i) {
      const bool has_length = !entry.tiles.empty() && i + 1 < tiling.size();
      tiles.push_back({index, i, tiling[i], has_length ? in.sized() : in.raw(in.remaining())});
    }
  }
  return tiles;
}

uint64_t values_in(std::span<const CodedTile> tiles) {
  uint64_t values = 0;
  for (const CodedTile& coded : tiles) values += coded.tile.count;
  return values;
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
