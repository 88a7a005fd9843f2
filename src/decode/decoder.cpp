#include "decode/decoder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/dtype.h"
#include "base/parallel.h"

namespace shoestring {
namespace {

using SharedPositions = std::shared_ptr<const Positions>;

// A sparse entry counts elements, and any other counts values. A complex element is two values.
Positions read_indices(const ReadEntry& entry) {
  const Tensor& tensor = entry.tensor;
  const uint64_t end =
      entry.codec_row().is_sparse ? tensor.size() : count_values(tensor.dtype, tensor.shape);
  return entry.head.code.read(entry.head.indices, entry.head.count, end);
}

SharedPositions read_value_positions(const ReadEntry& entry) {
  if (!entry.head.has_indices()) return nullptr;
  Positions indices = read_indices(entry);
  if (entry.codec_row().is_sparse)
    indices = value_positions(entry.tensor.dtype, std::move(indices));
  return std::make_shared<const Positions>(std::move(indices));
}

std::shared_ptr<const TileDecoder> open_entry(const ReadEntry& entry, SharedPositions positions) {
  const CodecRow& codec = entry.codec_row();
  return codec.open(codec, {entry.tensor, entry.context, entry.head.variant, std::move(positions)});
}

// The decoders of some entries. Tied entries share one, and those that select alike share indices.
class EntryDecoders {
 public:
  EntryDecoders(const Packet& packet, std::span<const size_t> wanted, int threads) {
    uint64_t coded_bytes = 0;
    for (const size_t index : wanted) {
      const ReadEntry& entry = packet.entries[index];
      sources_.push_back(entry.source);
      if (entry.head.selection == Selection::kLike) sources_.push_back(entry.head.owner);
      coded_bytes +=
          (entry.codec_row().has_selection() ? entry.head.indices : entry.context).size();
    }
    std::ranges::sort(sources_);
    sources_.erase(std::ranges::unique(sources_).begin(), sources_.end());

    threads = threads_for(8 * coded_bytes, threads);
    const auto for_each_source = [&](const auto& visit) {
      parallel_for(sources_.size(), threads, [&](size_t i) {
        const ReadEntry& entry = packet.entries[sources_[i]];
        naming(entry, [&] { visit(i, entry); });
      });
    };
    std::vector<SharedPositions> positions(sources_.size());
    for_each_source(
        [&](size_t i, const ReadEntry& entry) { positions[i] = read_value_positions(entry); });
    decoders_.resize(sources_.size());
    for_each_source([&](size_t i, const ReadEntry& entry) {
      const bool borrows = entry.head.selection == Selection::kLike;
      decoders_[i] = open_entry(entry, positions[borrows ? place_of(entry.head.owner) : i]);
    });
  }

  const std::shared_ptr<const TileDecoder>& operator[](const ReadEntry& entry) const {
    return decoders_[place_of(entry.source)];
  }

 private:
  size_t place_of(size_t source) const {
    return static_cast<size_t>(std::ranges::lower_bound(sources_, source) - sources_.begin());
  }

  std::vector<size_t> sources_;  // the entries that have a payload of their own, ascending
  std::vector<std::shared_ptr<const TileDecoder>> decoders_;
};

}  // namespace

uint64_t values_in(std::span<const CodedTile> tiles) {
  uint64_t values = 0;
  for (const CodedTile& coded : tiles) values += coded.tile.count;
  return values;
}

Decoder::Decoder(ByteSpan bytes, const DecodeContext& context) : threads_(context.threads) {
  // With the base at hand, a packet that names far too many tensors is refused before it is read.
  use_base(context, starts_with_base(bytes));
  packet_ = read_packet(bytes, base_);
  bind(context);
}

Decoder::Decoder(Packet packet, const DecodeContext& context)
    : threads_(context.threads), packet_(std::move(packet)) {
  bind(context);
}

void Decoder::use_base(const DecodeContext& context, bool is_needed) {
  check_threads(threads_);
  if (const auto* hashed = std::get_if<const IndexedBase*>(&context.base)) base_ = *hashed;
  const auto* given = std::get_if<BaseRef>(&context.base);
  if (given == nullptr || !is_needed || own_base_) return;
  own_base_ = open_base(*given, threads_);
  base_ = own_base_.get();
}

void Decoder::bind(const DecodeContext& context) {
  if (const auto* layouts = std::get_if<LayoutsOnly>(&context.base)) {
    describe_entries(packet_, [&](size_t i) -> const Tensor& { return (*layouts)(packet_, i); });
    return;
  }
  use_base(context, header().base.has_value());
  bind_base(packet_, base_, context.names);
}

std::vector<CodedTile> Decoder::open_tiles(SparseTiles sparse) const {
  std::vector<size_t> wanted;
  for (size_t i = 0; i < entries().size(); ++i) {
    if (sparse == SparseTiles::kDense || !entries()[i].codec_row().is_sparse) wanted.push_back(i);
  }
  return open_tiles(wanted);
}

std::vector<CodedTile> Decoder::open_tiles(std::span<const size_t> entries) const {
  const EntryDecoders decoders(packet_, entries, threads_);
  std::vector<CodedTile> tiles;
  for (const size_t index : entries) {
    const ReadEntry& entry = packet_.entries[index];
    const Tiling tiling(entry.tensor.dtype, entry.tensor.shape);
    const std::vector<ByteSpan> bytes = split_tiles(entry, tiling);
    for (size_t i = 0; i < bytes.size(); ++i)
      tiles.push_back({index, i, tiling[i], bytes[i], &entry.reference, decoders[entry]});
  }
  return tiles;
}

void Decoder::for_each_tile(std::span<const CodedTile> tiles,
                            const std::function<void(size_t)>& visit) const {
  parallel_for(tiles.size(), threads_for(values_in(tiles), threads_),
               [&](size_t index) { naming(entries()[tiles[index].entry], [&] { visit(index); }); });
}

Tensor Decoder::decode_entry(size_t entry) const {
  const std::vector<CodedTile> tiles = open_tiles(std::array{entry});
  Tensor tensor = allocate_tensors({{entries()[entry].tensor}}).items[0];
  for_each_tile(tiles, [&](size_t i) { tiles[i].decode_into(writable(tensor)); });
  return tensor;
}

SharedPositions Decoder::decode_sparse_positions(size_t entry) const {
  const ReadEntry& sparse = entries()[entry];
  SharedPositions elements;
  naming(sparse, [&] {
    elements = std::make_shared<const Positions>(read_indices(sparse));
    const bool is_complex = sparse.tensor.dtype != sparse.reference.dtype;
    open_entry(sparse, is_complex ? read_value_positions(sparse) : elements);
  });
  return elements;
}

uint64_t Decoder::working_bytes(std::span<const CodedTile> tiles) const {
  constexpr uint64_t kForAValue = 32;
  constexpr uint64_t kBookkeeping = 1024;
  uint64_t nbytes = 0;
  for (const CodedTile& coded : tiles) nbytes = std::max(nbytes, kForAValue * coded.tile.count);
  for (const ReadEntry& entry : entries()) nbytes += kBookkeeping + (4 * entry.tensor.name.size());
  for (const auto& [name, extra] : header().extras) {
    const auto* list = std::get_if<std::vector<Scalar>>(&extra);
    nbytes +=
        kBookkeeping + (4 * name.size()) + (list != nullptr ? list->size() * sizeof(double) : 0);
  }
  return nbytes + (kBookkeeping * tiles.size()) + (1 << 20);
}

}  // namespace shoestring
