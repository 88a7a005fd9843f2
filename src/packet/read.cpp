#include "packet/read.h"

#include <algorithm>
#include <string>
#include <unordered_set>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/text.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// A name takes hundreds of times its bytes in memory, so a reader with a base counts them first.
// Ties and extra state may give a packet more names than its base has, but not this many more.
void check_names(size_t count, const IndexedBase* base) {
  if (base == nullptr || count <= 4096 + (16 * base->tensors().items.size())) return;
  throw WrongBase("wrong base: the packet names " + std::to_string(count) +
                  " tensors or more, but the base has " +
                  std::to_string(base->tensors().items.size()));
}

size_t read_count(ByteReader& in, const IndexedBase* base) {
  const size_t count = read_tensor_count(in);
  check_names(count, base);
  return count;
}

void read_about_base(ByteReader& in, uint8_t flags, const IndexedBase* base, Header& header) {
  if ((flags & Header::kHasBase) != 0) header.base = {in.fixed<uint64_t>(), in.fixed<uint16_t>()};
  if (!header.base && (flags & (Header::kHasTies | Header::kHasOutline)) != 0) {
    throw_malformed("a packet with no base describes one");
  }
  NameCode names;
  size_t room = kMaxTensors;
  for (size_t groups = (flags & Header::kHasTies) != 0 ? in.count() : 0; groups > 0; --groups) {
    const size_t count = in.count();
    if (count < 2 || count > room) throw_malformed("a tie has too few names or too many");
    room -= count;
    check_names(kMaxTensors - room, base);
    std::vector<std::string>& group = header.ties.emplace_back();
    while (group.size() < count) group.push_back(names.read(in));
  }
  for (size_t left = (flags & Header::kHasOutline) != 0 ? read_count(in, base) : 0; left > 0;
       --left) {
    Tensor tensor{names.read(in)};
    read_layout(in, tensor);
    header.outline.push_back({std::move(tensor), in.fixed<uint16_t>()});
  }
}

void read_identity(ByteReader& in, uint8_t features, const Packet& packet, NameCode& names,
                   Entry& entry) {
  const Header& header = packet.header;
  entry.is_rim = (features & Entry::kIsRim) != 0;
  entry.has_own_name = (features & Entry::kHasOwnName) != 0;
  const bool is_resized = (features & Entry::kIsResized) != 0;
  if (const uint64_t twin = header.base && !entry.is_rim ? in.varint() : 0; twin != 0) {
    entry.slot = twin - 1;
  }
  if (((entry.has_own_name || is_resized) && !entry.slot) || (entry.has_own_name && header.is_list))
    throw_malformed("an entry differs from a twin that it does not have");
  if (entry.is_rim) {
    if (packet.entries.empty() || !packet.entries.back().whole_shape)
      throw_malformed("a rim follows no resized tensor");
    return;
  }
  if (entry.has_own_name || (!entry.slot && !header.is_list)) entry.tensor.name = names.read(in);
  if (is_resized || !entry.slot) read_layout(in, entry.tensor);
  if (is_resized) entry.whole_shape = entry.tensor.shape;
}

// An entry whose payload has yet to be found.
struct PendingPayload {
  ReadEntry* entry;
  uint64_t size;
};

void take_payload(ReadEntry& entry, ByteSpan bytes) {
  ByteReader payload(bytes);
  switch (entry.codec_row().framing) {
    case Framing::kContextAndTiles:
      entry.context = payload.sized();
      [[fallthrough]];
    case Framing::kTiles:
      entry.tiles = payload.raw(payload.remaining());
      break;
    case Framing::kSelectionAndContext:
      entry.head = read_head(payload);
      entry.context = payload.raw(payload.remaining());
  }
}

// Returns the size of its payload, which it reads unless that lies in a heap.
uint64_t read_entry(ByteReader& in, bool has_features, Packet& packet, NameCode& names) {
  const size_t remaining = in.remaining();
  const bool is_in_checkpoint = packet.header.is_in_checkpoint;
  const uint8_t features = has_features ? in.byte() : 0;
  if (!is_in_checkpoint && (features & ~Entry::kFeaturesOfAnyPacket) != 0)
    throw_newer("entry features " + std::to_string(features));
  ReadEntry entry;
  entry.source = packet.entries.size();
  read_identity(in, features, packet, names, entry);
  entry.domain.ignores_base = (features & Entry::kIgnoresBase) != 0;
  if ((features & Entry::kIsLogarithmic) != 0) entry.domain.log_offset = in.fixed<int16_t>();
  entry.wave = features >> Entry::kWaveShift;

  const uint64_t descriptor = in.varint();
  entry.role = read_role(descriptor % Entry::kNonnegative);
  entry.nonnegative = (descriptor & Entry::kNonnegative) != 0;
  uint64_t size = 0;
  if (const uint64_t codec = descriptor >> Entry::kCodecShift; codec != 0) {
    entry.codec = find_codec(codec).id;
    size = in.varint();
    if (!is_in_checkpoint) take_payload(entry, in.raw(size));
  } else {
    const uint64_t source = in.varint();
    if (source >= packet.entries.size()) throw_malformed("an entry is tied to a later one");
    entry.tied_to = source;
  }
  entry.nbytes = remaining - in.remaining() + (is_in_checkpoint ? size : 0);
  packet.entries.push_back(std::move(entry));
  return size;
}

// Returns the entries that have a payload of their own.
std::vector<PendingPayload> read_section(ByteReader& in, uint8_t flags, const IndexedBase* base,
                                         Packet& packet) {
  constexpr uint8_t kKnown = Header::kHasBase | Header::kIsList | Header::kHasManifest |
                             Header::kHasTies | Header::kHasFeatures | Header::kHasOutline;
  const int others = flags & ~kKnown;
  if (others != 0 && others != Header::kHasResult)
    throw_newer("packet flags " + std::to_string(flags));
  Header& header = packet.header;
  header.is_list = (flags & Header::kIsList) != 0;
  if ((flags & Header::kHasResult) != 0) header.result = in.fixed<uint64_t>();
  read_about_base(in, flags, base, header);
  header.extras = read_extras(in);
  if ((flags & Header::kHasManifest) != 0) header.manifest = in.sized();

  NameCode names;
  std::vector<uint64_t> sizes;
  for (size_t left = read_count(in, base); left > 0; --left) {
    sizes.push_back(read_entry(in, (flags & Header::kHasFeatures) != 0, packet, names));
  }
  std::vector<PendingPayload> pending;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!packet.entries[i].tied_to) pending.push_back({&packet.entries[i], sizes[i]});
  }
  return pending;
}

void finish_section(Packet& packet) {
  size_t position = 0;
  for (ReadEntry& entry : packet.entries) {
    if (packet.header.is_list && !entry.slot) entry.tensor.name = std::to_string(position);
    position += entry.is_rim ? 0 : 1;
    if (!entry.tied_to) continue;
    const ReadEntry& source = packet.entries[*entry.tied_to];
    entry.codec = source.codec;
    entry.head = source.head;
    entry.context = source.context;
    entry.tiles = source.tiles;
    entry.source = source.source;
    entry.domain = source.domain;
  }
  if (!packet.header.base) check_entries(packet);
}

Contents read_checkpoint(ByteReader& in, const IndexedBase* base) {
  if (in.remaining() < sizeof(uint64_t)) throw_malformed("a checkpoint has no table");
  ByteReader table(in.raw(in.remaining() - sizeof(uint64_t)));
  ByteReader heap(table.raw(in.fixed<uint64_t>()));

  Contents contents{{{.is_in_checkpoint = true}, {}}, {{.is_in_checkpoint = true}, {}}};
  std::vector<PendingPayload> pending = read_section(table, table.byte(), base, contents.model);
  std::ranges::copy(read_section(table, table.byte(), base, contents.companions),
                    std::back_inserter(pending));
  contents.blobs.resize(table.count());
  for (Blob& blob : contents.blobs) {
    blob.size = table.varint();
    blob.frames = heap.raw(table.varint());
  }
  table.expect_end();

  std::ranges::stable_sort(pending, {},
                           [](const PendingPayload& each) { return each.entry->wave; });
  for (const auto& [entry, size] : pending) take_payload(*entry, heap.raw(size));
  heap.expect_end();
  finish_section(contents.companions);
  return contents;
}

}  // namespace

Contents read_contents(ByteSpan bytes, const IndexedBase* base) {
  ByteReader in = kPacketEnvelope.open(bytes);
  Contents contents;
  if (const uint8_t flags = in.byte(); flags == kCheckpointMark) {
    contents = read_checkpoint(in, base);
  } else {
    read_section(in, flags, base, contents.model);
    in.expect_end();
  }
  finish_section(contents.model);
  return contents;
}

bool starts_with_base(ByteSpan bytes) {
  constexpr size_t kFlags = 5;  // after the magic and the version
  return bytes.size() > kFlags && (bytes[kFlags] & Header::kHasBase) != 0;
}

void check_entries(Packet& packet) {
  std::unordered_set<std::string_view, NameHash> names;
  for (ReadEntry& entry : packet.entries) {
    const Tensor& tensor = entry.tensor;
    const CodecRow& codec = entry.codec_row();
    const auto refuse = [&](const char* why) {
      throw_malformed("tensor " + quote(tensor.name) + " " + why);
    };
    entry.reference.dtype = value_type(tensor.dtype);
    entry.reference.nonnegative = entry.nonnegative;
    entry.reference.domain = entry.domain;
    if (!entry.is_rim && !names.insert(tensor.name).second) refuse("comes twice");
    if (entry.domain.log_offset && !codec.has_step) {
      refuse("has logarithms, but a codec that takes none");
    }
    if (codec.is_lossy && !is_float(entry.reference.dtype)) {
      refuse("has a codec that is for floating-point values");
    }
    if (tensor.size() == 0 &&
        (!entry.tiles.empty() || codec.framing == Framing::kContextAndTiles)) {
      refuse("is empty, but has values");
    }
    if (codec.is_sparse && (entry.tied_to || entry.head.selection != Selection::kIndices)) {
      refuse("is sparse, but has no indices of its own");
    }
    if (entry.head.selection == Selection::kLike) {
      const ReadEntry* owner =
          entry.head.owner < packet.entries.size() ? &packet.entries[entry.head.owner] : nullptr;
      if (owner == nullptr || !owner->head.has_indices() || owner->tied_to ||
          owner->codec_row().is_sparse ||
          count_values(owner->tensor.dtype, owner->tensor.shape) !=
              count_values(tensor.dtype, tensor.shape)) {
        refuse("takes its indices from an entry that has none for it");
      }
    }
    if (codec.is_sparse && (entry.whole_shape || entry.is_rim)) {
      refuse("is both sparse and resized");
    }
    if (entry.tied_to && !have_same_layout(packet.entries[*entry.tied_to].tensor, tensor)) {
      refuse("is tied to one of another dtype or shape");
    }
  }
}

void describe_entries(Packet& packet, const std::function<const Tensor&(size_t)>& tensor_of) {
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    const Tensor& tensor = tensor_of(i);
    packet.entries[i].tensor = {tensor.name, tensor.dtype, tensor.shape};
  }
  check_entries(packet);
}

std::vector<ByteSpan> split_tiles(const ReadEntry& entry, const Tiling& tiling) {
  std::vector<ByteSpan> tiles(tiling.size());
  if (entry.tiles.empty()) return tiles;
  ByteReader in(entry.tiles);
  for (ByteSpan& tile : tiles) tile = &tile != &tiles.back() ? in.sized() : in.raw(in.remaining());
  return tiles;
}

void naming(const Entry& entry, const std::function<void()>& read) {
  try {
    read();
  } catch (const CorruptPacket& error) {
    throw CorruptPacket("tensor " + quote(entry.tensor.name) + " cannot be read: " + error.what());
  }
}

bool is_lossy(const ReadEntry& entry) {
  const CodecRow& codec = entry.codec_row();
  return codec.is_lossy || (entry.head.selection != Selection::kAll && !codec.is_sparse);
}

bool is_unchanged(const ReadEntry& entry) {
  const CodecRow& codec = entry.codec_row();
  return entry.slot && !codec.is_lossy && !codec.needs_context() && entry.tiles.empty() &&
         entry.domain.is_plain();
}

bool are_alike(const Packet& packet, size_t one, size_t other) {
  const ReadEntry& first = packet.entries[one];
  const ReadEntry& second = packet.entries[other];
  return (is_unchanged(first) && is_unchanged(second)) ||
         (first.tied_to.value_or(one) == second.tied_to.value_or(other) &&
          first.nonnegative == second.nonnegative &&
          first.slot.has_value() == second.slot.has_value());
}

}  // namespace shoestring
