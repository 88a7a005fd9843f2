#include "stream/receipt.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/commit.h"
#include "base/dtype.h"
#include "codecs/lossless/lossless.h"

namespace shoestring {
namespace {

// Whether an entry's change can be decoded without its base. A sum of the base and a difference
// can, to within float32's rounding, unless the sum is rounded further, raised to zero, or replaced
// verbatim.
bool decodes_without_base(const ReadEntry& entry, std::span<const CodedTile> tiles) {
  if (!entry.reference.base.present() || is_unchanged(entry)) return true;
  return size_of(entry.reference.dtype) >= 4 && !entry.nonnegative &&
         std::ranges::all_of(tiles, [](const CodedTile& coded) {
           return coded.decoder->holds_only_differences(coded.bytes);
         });
}

// The tiles that changed anything. A record in the receipt takes the place of a tile's own bytes.
std::vector<CodedTile> open_changes(const Decoder& decoder, const Receipt& receipt,
                                    std::span<const Residual> residuals) {
  static const Reference kFloats{DType::kFloat32};
  static const Reference kDoubles{DType::kFloat64};
  std::vector<CodedTile> tiles;
  for (CodedTile& coded : decoder.open_tiles(SparseTiles::kNone)) {
    const ReadEntry& entry = decoder.entries()[coded.entry];
    const Receipt::Item& item = receipt.items[coded.entry];
    if (!has_residual(entry)) continue;
    const bool is_recorded = !item.changes.empty();
    if (is_recorded) {
      coded.bytes = item.changes[coded.index];
      coded.reference =
          residuals[item.residual].real_type() == kDoubles.dtype ? &kDoubles : &kFloats;
      coded.decoder = {std::shared_ptr<void>(), &lossless_codec()};
    }
    if (!coded.bytes.empty() || (!is_recorded && entry.codec_row().needs_context()))
      tiles.push_back(std::move(coded));
  }
  return tiles;
}

}  // namespace

ReceiptWriter::ReceiptWriter(uint64_t checksum, const Decoder& decoder,
                             std::span<const CodedTile> tiles, std::span<const size_t> residuals)
    : tiles_(tiles), receipt_{checksum} {
  for (const size_t residual : residuals) receipt_.items.push_back({residual});
  for (std::span<const CodedTile> rest = tiles; !rest.empty();) {
    const size_t index = rest[0].entry;
    const std::span own(
        rest.begin(), std::ranges::find_if(rest, [&](auto& next) { return next.entry != index; }));
    rest = rest.subspan(own.size());
    const ReadEntry& entry = decoder.entries()[index];
    if (!has_residual(entry) || decodes_without_base(entry, own)) continue;
    receipt_.items[index].changes.resize(own.size());
    most_bytes_ += values_in(own) * (1 + std::max<size_t>(size_of(entry.reference.dtype), 4));
  }
}

void ReceiptWriter::record(size_t tile, const DecodedTile& decoded) {
  const CodedTile& coded = tiles_[tile];
  receipt_.items[coded.entry].changes[coded.index] =
      record_change(*coded.reference, decoded, coded.tile);
}

void add_back(Packet packet, const Receipt& receipt, std::span<Residual> residuals, int threads) {
  if (packet.entries.size() != receipt.items.size() || packet.header.is_in_checkpoint)
    throw_malformed("a receipt is another packet's");
  const auto residual_of = [&](size_t entry) -> Residual& {
    return residuals[receipt.items[entry].residual];
  };
  const LayoutsOnly layouts = [&](const Packet& read, size_t entry) -> const Tensor& {
    const Tensor& own = read.entries[entry].tensor;
    return is_extra_state(own.name) ? own : residual_of(entry).tensor();
  };
  const Decoder decoder(std::move(packet), {layouts, threads});
  const std::vector<CodedTile> tiles = open_changes(decoder, receipt, residuals);

  // A loaded receipt is untrusted, so every tile is tried before any counts.
  decoder.for_each_tile(tiles, [&](size_t i) { tiles[i].decode(); });
  std::map<Residual*, Residual> copies;
  for (const CodedTile& coded : tiles) {
    Residual& residual = residual_of(coded.entry);
    if (residual.holders() != 1 && !copies.contains(&residual))
      copies.emplace(&residual, residual.copy());
  }

  Commit commit(decoder.working_bytes(tiles));
  for (const auto& [residual, copy] : copies) residual->share(copy);
  commit.for_each(tiles.size(), threads_for(values_in(tiles), threads), [&](size_t i) {
    const CodedTile& coded = tiles[i];
    residual_of(coded.entry).add(coded.reference->dtype, coded.decode(), coded.tile);
  });
}

}  // namespace shoestring
