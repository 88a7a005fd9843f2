#include <algorithm>

#include "base/tensor.h"
#include "codecs/decode.h"
#include "packet/read.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

double unpacked_size(const ReadEntry& entry) {
  if (entry.codec != CodecId::kSparse) return static_cast<double>(entry.tensor.nbytes());
  return static_cast<double>(entry.codes.size() + (entry.head.count * sizeof(uint64_t)));
}

// A sparse entry's positions, of elements rather than values.
std::shared_ptr<const Positions> positions_of(const ReadEntry& entry) {
  if (entry.codec != CodecId::kSparse) return nullptr;
  const Head& head = entry.head;
  if (entry.tensor.dtype == entry.reference.dtype) return entry.reference.named->positions;
  return std::make_shared<const Positions>(
      head.code.read(head.indices, head.count, entry.tensor.size()));
}

std::string codec_of(const ReadEntry& entry) {
  const std::string_view name = entry.tied_to ? "tied" : find_codec(entry.codec).name;
  return entry.tied_to || entry.codec == CodecId::kSparse ? std::string(name)
                                                          : entry.head.describe(name);
}

}  // namespace

Tensors unpack(ByteSpan packet, const Tensors* base, const UnpackOptions& options) {
  Packet read = read_packet(packet);
  bind_base(read, open_base(read.header.base ? base : nullptr, options.threads));
  if (!read.header.base) {
    double nbytes = 0;
    for (const ReadEntry& entry : read.entries) nbytes += unpacked_size(entry);
    check_decoded_size(nbytes, options.max_decoded_bytes);
  }
  const std::vector<CodedTile> tiles = open_tiles(read, SparseTiles::kNone, options.threads);

  Tensors tensors{.is_list = read.header.is_list};
  for (const ReadEntry& entry : read.entries)
    tensors.items.emplace_back(entry.tensor).positions = positions_of(entry);
  tensors = allocate_tensors(std::move(tensors));
  for (size_t i = 0; i < read.entries.size(); ++i) {
    if (tensors.items[i].positions)
      std::ranges::copy(read.entries[i].codes, writable(tensors.items[i]));
  }
  for_each_tile(read, tiles, options.threads, [&](size_t i) {
    const CodedTile& coded = tiles[i];
    const ReadEntry& entry = read.entries[coded.entry];
    decode_into(entry.codec, coded.bytes, entry.reference, coded.tile,
                writable(tensors.items[coded.entry]));
  });
  return tensors;
}

PacketInfo inspect(ByteSpan packet, const Tensors* base, int threads) {
  Packet read = read_packet(packet);
  const bool is_described = !read.header.base || base != nullptr;
  if (is_described) bind_base(read, open_base(read.header.base ? base : nullptr, threads));

  PacketInfo info{packet.size(), std::nullopt, std::move(read.header.extras), {}};
  if (read.header.base) info.base_fingerprint = read.header.base->fingerprint;
  for (const ReadEntry& entry : read.entries) {
    EntryInfo& listed = info.entries.emplace_back();
    if (is_described) {
      listed.name = entry.tensor.name;
      listed.dtype = entry.tensor.dtype;
      listed.shape = entry.tensor.shape;
    }
    listed.role = entry.role;
    listed.codec = codec_of(entry);
    listed.nbytes = entry.nbytes;
  }
  return info;
}

}  // namespace shoestring
