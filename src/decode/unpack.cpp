#include "decode/unpack.h"

#include <algorithm>

#include "base/overlap.h"
#include "base/resizing.h"
#include "base/tensor.h"
#include "codecs/decode.h"
#include "decode/limits.h"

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
  if (entry.domain.log_offset && !entry.tied_to) return "log+" + std::string(name);
  return entry.tied_to || entry.codec == CodecId::kSparse ? std::string(name)
                                                          : entry.head.describe(name);
}

// For each entry, the first whose result it may share: they are one tensor in the base, and stay
// so.
std::vector<size_t> find_shared(const Packet& packet, const Base* base) {
  std::vector<Tensor> twins(base ? packet.entries.size() : 0, Tensor{.shape = {0}});
  for (size_t i = 0; i < twins.size(); ++i) {
    const ReadEntry& entry = packet.entries[i];
    if (entry.slot && !entry.whole_shape && entry.codec != CodecId::kSparse)
      twins[i] = (*base)[*entry.slot];
  }
  std::vector<size_t> firsts = find_first_views(twins);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (!are_alike(packet, firsts[i], i)) firsts[i] = i;
  }
  return firsts;
}

// Makes one tensor of each rim and the common part before it.
void join_rims(const Packet& packet, Tensors& tensors) {
  size_t kept = 0;
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    if (!packet.entries[i].is_rim) {
      std::swap(tensors.items[kept++], tensors.items[i]);
      continue;
    }
    Tensor& common = tensors.items[kept - 1];
    const Tensor whole =
        allocate_tensors({{packet.entries[i - 1].whole()}, tensors.is_list}).items[0];
    join_rim(common, tensors.items[i], whole);
    common = whole;
  }
  tensors.items.resize(kept);
}

}  // namespace

void check_limits(const Packet& packet, SparseTiles sparse, uint64_t max_decoded_bytes) {
  double nbytes = 0;
  for (const ReadEntry& entry : packet.entries) {
    if (!entry.is_bounded_by_base()) nbytes += unpacked_size(entry, sparse);
  }
  check_decoded_size(nbytes, max_decoded_bytes);
  check_decoding_work(packet, max_decoded_bytes);
}

Tensor decode_tensor(const Packet& packet, size_t entry, int threads) {
  Tensor common = decode_entry(packet, entry, threads);
  if (entry + 1 == packet.entries.size() || !packet.entries[entry + 1].is_rim) return common;
  Tensor whole = allocate_tensors({{packet.entries[entry].whole()}}).items[0];
  join_rim(common, decode_entry(packet, entry + 1, threads), whole);
  return whole;
}

Tensors unpack(ByteSpan packet, const Tensors* base, const UnpackOptions& options) {
  auto opened = open_base(holds_only_differences(packet) ? base : nullptr, options.threads);
  Packet read = read_packet(packet, opened.get());
  if (!opened && read.header.base) opened = open_base(base, options.threads);
  bind_base(read, opened.get());
  check_limits(read, SparseTiles::kNone, options.max_decoded_bytes);
  std::vector<CodedTile> tiles = open_tiles(read, SparseTiles::kNone, options.threads);
  const std::vector<ReadEntry>& entries = read.entries;

  Tensors tensors{.is_list = read.header.is_list};
  for (const ReadEntry& entry : entries)
    tensors.items.emplace_back(entry.tensor).positions = positions_of(entry);
  const std::vector<size_t> firsts = find_shared(read, opened.get());
  tensors = allocate_tensors(std::move(tensors), firsts);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (tensors.items[i].positions) std::ranges::copy(entries[i].codes, writable(tensors.items[i]));
  }
  if (opened) std::erase_if(tiles, [&](auto& coded) { return firsts[coded.entry] != coded.entry; });
  for_each_tile(read, tiles, options.threads, [&](size_t i) {
    const auto& [entry, index, tile, bytes] = tiles[i];
    decode_into(entries[entry].codec, bytes, entries[entry].reference, tile,
                writable(tensors.items[entry]));
  });
  join_rims(read, tensors);
  return tensors;
}

PacketInfo describe_packet(Packet packet, uint64_t nbytes, const Tensors* base, Names names,
                           int threads) {
  const bool is_described = !packet.header.base || base != nullptr;
  if (is_described)
    bind_base(packet, open_base(packet.header.base ? base : nullptr, threads).get(), names);

  PacketInfo info{nbytes, std::nullopt, std::move(packet.header.extras), {}};
  if (packet.header.base) info.base_fingerprint = packet.header.base->fingerprint;
  for (const ReadEntry& entry : packet.entries) {
    if (entry.is_rim) {
      info.entries.back().nbytes += entry.nbytes;
      continue;
    }
    EntryInfo& listed = info.entries.emplace_back();
    if (is_described || !entry.slot) {
      listed.name = entry.tensor.name;
      listed.dtype = entry.tensor.dtype;
      listed.shape = entry.whole().shape;
    }
    listed.role = entry.role;
    listed.codec = codec_of(entry);
    listed.nbytes = entry.nbytes;
  }
  return info;
}

PacketInfo inspect(ByteSpan packet, const Tensors* base, int threads) {
  return describe_packet(read_packet(packet), packet.size(), base, Names::kReceivers, threads);
}

}  // namespace shoestring
