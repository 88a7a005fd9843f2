#include "decode/mismatch.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/text.h"
#include "codecs/decode.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

std::string other_values(const Tensor& tensor) {
  return "tensor " + quote(tensor.name) + " has other values";
}

std::string one_too_many(const Tensor& tensor) {
  return "tensor " + quote(tensor.name) + " was not in the packet's base";
}

std::optional<std::string> compare_with_outline(const Header& header, const IndexedBase& base) {
  NameIndex tied;
  for (const std::vector<std::string>& group : header.ties) {
    const auto here =
        std::ranges::find_if(group, [&](auto& name) { return base.find(name).has_value(); });
    for (size_t i = 0; here != group.end() && i < group.size(); ++i)
      tied.emplace(group[i], base.find(*here).value_or(0));
  }
  std::vector<bool> is_expected(base.tensors().items.size());
  for (const auto& [tensor, digest] : header.outline) {
    std::optional<size_t> slot = base.find(tensor.name);
    if (!slot && tied.contains(tensor.name)) slot = tied.at(tensor.name);
    if (!slot) return "it lacks tensor " + quote(tensor.name);
    if (!have_same_layout(base[*slot], tensor))
      return describe_mismatch(base[*slot], tensor, "in the packet's base");
    if (static_cast<uint16_t>(base.digest(*slot)) != digest) return other_values(base[*slot]);
    is_expected[*slot] = true;
  }
  for (const std::vector<size_t>& group : base.ties()) {
    const bool any = std::ranges::any_of(group, [&](size_t slot) { return is_expected[slot]; });
    for (const size_t slot : group) is_expected[slot] = any;
  }
  for (size_t slot = 0; slot < base.size(); ++slot) {
    if (!is_expected[slot]) return one_too_many(base[slot]);
  }
  return std::nullopt;
}

// An exact tile carries a hash of its result, which another base does not give.
std::optional<std::string> try_exact_entries(const Packet& packet, const IndexedBase& base) {
  for (const ReadEntry& entry : packet.entries) {
    const CodecRow& codec = entry.codec_row();
    if (codec.is_lossy || entry.whole_shape || entry.tiles.empty()) continue;
    if (!entry.slot || *entry.slot >= base.size()) continue;
    const Tensor& twin = base[*entry.slot];
    const Reference reference{value_type(twin.dtype), Values(twin)};
    const Tiling tiling(twin.dtype, twin.shape);
    try {
      const std::vector<ByteSpan> tiles = split_tiles(entry, tiling);
      for (size_t i = 0; i < tiles.size(); ++i)
        const DecodedTile decoded(codec.tile_codec(), tiles[i], reference, tiling[i]);
    } catch (const Error&) {
      return other_values(twin);
    }
  }
  return std::nullopt;
}

std::optional<std::string> leave_one_out(const Header& header, const IndexedBase& base) {
  constexpr size_t kMostTried = 512;  // as the time goes by the square
  if (base.size() == 0 || base.size() > kMostTried || base.tensors().is_list) return std::nullopt;
  std::vector<NamedSlot> others;
  for (size_t slot = 1; slot < base.size(); ++slot) others.push_back({base[slot].name, slot});
  for (size_t slot = 0; slot < base.size(); ++slot) {
    if (base.identify(others, false) == header.base) return one_too_many(base[slot]);
    if (slot < others.size()) others[slot] = {base[slot].name, slot};
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_difference(const Packet& packet, const IndexedBase& base) {
  const Header& header = packet.header;
  if (!header.outline.empty()) return compare_with_outline(header, base);
  if (header.base && base.id().layout == header.base->layout)
    return try_exact_entries(packet, base);
  return leave_one_out(header, base);
}

}  // namespace shoestring
