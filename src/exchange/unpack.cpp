#include "base/tensor.h"
#include "codecs/decode.h"
#include "packet/read.h"
#include "shoestring/packet.h"

namespace shoestring {

Tensors unpack(ByteSpan packet, const Tensors* base, const UnpackOptions& options) {
  Packet read = read_packet(packet);
  bind_base(read, open_base(read.header.base ? base : nullptr, options.threads));
  if (!read.header.base) {
    double nbytes = 0;
    for (const Entry& entry : read.entries) nbytes += static_cast<double>(entry.tensor.nbytes());
    check_decoded_size(nbytes, options.max_decoded_bytes);
  }
  const std::vector<CodedTile> tiles = open_tiles(read, options.threads);

  Tensors tensors{.is_list = read.header.is_list};
  for (const Entry& entry : read.entries) tensors.items.push_back(entry.tensor);
  tensors = allocate_tensors(std::move(tensors));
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
    listed.codec = entry.tied_to ? "tied" : find_codec(entry.codec).name;
    listed.nbytes = entry.nbytes;
  }
  return info;
}

}  // namespace shoestring
