#include <algorithm>

#include "base/tensor.h"
#include "codecs/decode.h"
#include "packet/limits.h"
#include "packet/read.h"
#include "shoestring/checkpoint.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

double unpacked_size(const ReadEntry& entry, SparseTiles sparse) {
  if (entry.codec != CodecId::kSparse || sparse == SparseTiles::kDense)
    return static_cast<double>(entry.tensor.nbytes());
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

// A packet that is ready to be decoded, any entries at a time.
struct Unpacker {
  Unpacker(ByteSpan bytes, const Tensors* base, const UnpackOptions& options, SparseTiles sparse)
      : packet(read_packet(bytes)), threads(options.threads) {
    bind_base(packet, open_base(packet.header.base ? base : nullptr, threads).get());
    double nbytes = 0;
    for (const ReadEntry& entry : packet.entries) {
      if (!entry.slot) nbytes += unpacked_size(entry, sparse);
    }
    check_decoded_size(nbytes, options.max_decoded_bytes);
    check_decoding_work(packet, options.max_decoded_bytes);
    tiles = open_tiles(packet, sparse, threads);
  }

  // The entries from `first` to `end`, into tensors from `allocate_tensors`.
  void decode(size_t first, size_t end, const Tensors& tensors) const {
    const std::span own(std::ranges::lower_bound(tiles, first, {}, &CodedTile::entry),
                        std::ranges::lower_bound(tiles, end, {}, &CodedTile::entry));
    for_each_tile(packet, own, threads, [&](size_t i) {
      const ReadEntry& entry = packet.entries[own[i].entry];
      decode_into(entry.codec, own[i].bytes, entry.reference, own[i].tile,
                  writable(tensors.items[own[i].entry - first]));
    });
  }

  Packet packet;
  int threads;
  std::vector<CodedTile> tiles;
};

}  // namespace

Tensors unpack(ByteSpan packet, const Tensors* base, const UnpackOptions& options) {
  const Unpacker unpacker(packet, base, options, SparseTiles::kNone);
  const std::vector<ReadEntry>& entries = unpacker.packet.entries;

  Tensors tensors{.is_list = unpacker.packet.header.is_list};
  for (const ReadEntry& entry : entries)
    tensors.items.emplace_back(entry.tensor).positions = positions_of(entry);
  tensors = allocate_tensors(std::move(tensors));
  for (size_t i = 0; i < entries.size(); ++i) {
    if (tensors.items[i].positions) std::ranges::copy(entries[i].codes, writable(tensors.items[i]));
  }
  unpacker.decode(0, entries.size(), tensors);
  return tensors;
}

struct CheckpointReader::State : Unpacker {
  using Unpacker::Unpacker;
};

CheckpointReader::CheckpointReader(ByteSpan packet, const Tensors* base,
                                   const UnpackOptions& options)
    : state_(std::make_unique<State>(packet, base, options, SparseTiles::kDense)) {}
CheckpointReader::CheckpointReader(CheckpointReader&&) noexcept = default;
CheckpointReader& CheckpointReader::operator=(CheckpointReader&&) noexcept = default;
CheckpointReader::~CheckpointReader() = default;

ByteSpan CheckpointReader::manifest() const { return state_->packet.header.manifest; }

Tensors CheckpointReader::layouts() const {
  Tensors tensors{.is_list = state_->packet.header.is_list};
  for (const ReadEntry& entry : state_->packet.entries) tensors.items.push_back(entry.tensor);
  return tensors;
}

Tensor CheckpointReader::read(size_t index) const {
  if (index >= state_->packet.entries.size()) {
    throw Error("the packet has no tensor number " + std::to_string(index));
  }
  Tensors tensors = allocate_tensors({{state_->packet.entries[index].tensor}});
  state_->decode(index, index + 1, tensors);
  return std::move(tensors.items[0]);
}

PacketInfo inspect(ByteSpan packet, const Tensors* base, int threads) {
  Packet read = read_packet(packet);
  const bool is_described = !read.header.base || base != nullptr;
  if (is_described) bind_base(read, open_base(read.header.base ? base : nullptr, threads).get());

  PacketInfo info{packet.size(), std::nullopt, std::move(read.header.extras), {}};
  if (read.header.base) info.base_fingerprint = read.header.base->fingerprint;
  for (const ReadEntry& entry : read.entries) {
    EntryInfo& listed = info.entries.emplace_back();
    if (is_described || !entry.slot) {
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
