#include "decode/unpack.h"

#include <algorithm>

#include "base/overlap.h"
#include "base/parallel.h"
#include "base/resizing.h"
#include "base/tensor.h"
#include "decode/limits.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

// For each entry, the first whose result it may share: they are one tensor in the base, and stay
// so.
std::vector<size_t> find_shared(const Packet& packet, const IndexedBase* base) {
  std::vector<Tensor> twins(base ? packet.entries.size() : 0, Tensor{.shape = {0}});
  for (size_t i = 0; i < twins.size(); ++i) {
    const ReadEntry& entry = packet.entries[i];
    if (entry.slot && !entry.whole_shape && !entry.codec_row().is_sparse)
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

// The names, dtypes and shapes, and the positions of sparse tensors.
Tensors lay_out(const Decoder& decoder) {
  Tensors tensors{.is_list = decoder.header().is_list};
  std::vector<size_t> sparse;
  uint64_t index_bytes = 0;
  for (const ReadEntry& entry : decoder.entries()) {
    if (entry.codec_row().is_sparse) {
      sparse.push_back(tensors.items.size());
      index_bytes += entry.head.indices.size();
    }
    tensors.items.push_back(entry.tensor);
  }
  parallel_for(sparse.size(), threads_for(8 * index_bytes, decoder.threads()), [&](size_t i) {
    tensors.items[sparse[i]].positions = decoder.decode_sparse_positions(sparse[i]);
  });
  return tensors;
}

}  // namespace

Tensor decode_tensor(const Decoder& decoder, size_t entry) {
  const std::vector<ReadEntry>& entries = decoder.entries();
  Tensor common = decoder.decode_entry(entry);
  if (entry + 1 == entries.size() || !entries[entry + 1].is_rim) return common;
  Tensor whole = allocate_tensors({{entries[entry].whole()}}).items[0];
  join_rim(common, decoder.decode_entry(entry + 1), whole);
  return whole;
}

Tensors unpack(ByteSpan packet, const BaseRef& base, const UnpackOptions& options) {
  const Decoder decoder(packet, {base, options.threads});
  check_limits(decoder.packet(), SparseTiles::kNone, options.max_decoded_bytes);
  std::vector<CodedTile> tiles = decoder.open_tiles(SparseTiles::kNone);

  const std::vector<size_t> firsts = find_shared(decoder.packet(), decoder.base());
  Tensors tensors = allocate_tensors(lay_out(decoder), firsts);
  for (size_t i = 0; i < tensors.items.size(); ++i) {
    if (tensors.items[i].positions)
      std::ranges::copy(decoder.entries()[i].context, writable(tensors.items[i]));
  }
  if (!firsts.empty())
    std::erase_if(tiles,
                  [&](const CodedTile& coded) { return firsts[coded.entry] != coded.entry; });
  decoder.for_each_tile(
      tiles, [&](size_t i) { tiles[i].decode_into(writable(tensors.items[tiles[i].entry])); });
  join_rims(decoder.packet(), tensors);
  return tensors;
}

}  // namespace shoestring
