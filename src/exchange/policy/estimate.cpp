#include <algorithm>
#include <bit>

#include "base/dtype.h"
#include "exchange/draft.h"
#include "exchange/named.h"
#include "exchange/packer.h"
#include "shoestring/policy.h"

namespace shoestring {
namespace {

// The most that the indices of `kept` among `count` can take.
uint64_t most_index_bytes(const Recipe& recipe, uint64_t kept, uint64_t count) {
  if (recipe.indices)
    return divide_up(GolombCode::fitted(*recipe.indices).bits(*recipe.indices), 8);
  const auto bits = [&](int shift) {
    return (kept * static_cast<uint64_t>(shift + 1)) + (count >> shift);
  };
  if (recipe.top_k.is_upstream)
    return divide_up(bits(GolombCode::nominal(recipe.top_k.dropped()).shift), 8);
  uint64_t least = bits(0);
  for (int shift = 1; count >> shift != 0; ++shift) least = std::min(least, bits(shift));
  return divide_up(least, 8);
}

std::optional<size_t> kept_by(const Draft& draft) {
  const Recipe& recipe = draft.recipe;
  if (recipe.indices) return count_values(draft.entry.tensor.dtype, {recipe.indices->size()});
  if (recipe.selection == Selection::kTopK) return recipe.top_k.kept_of(draft.tiling.values());
  if (recipe.top_k.is_upstream) return draft.tiling.values();
  return std::nullopt;
}

void reserve(Draft& draft, const Draft& owner) {
  const Recipe& recipe = draft.recipe;
  const Tensor& tensor = draft.entry.tensor;
  if (!recipe.is_named() || recipe.selection == Selection::kNonzero) {
    draft.reserved = 1 + tensor.nbytes();
    return;
  }
  const std::optional<size_t> kept = kept_by(owner);
  const Layout layout = layout_of(tensor, recipe.variant, kept);
  const CodecRow& codec = codec_for(recipe, layout);
  draft.entry.codec = codec.id;
  draft.reserved = 1 + codec.value_codec().size(layout);
  if (&owner != &draft) {
    draft.reserved += kept ? varint_size(UINT32_MAX) : 0;
  } else if (kept) {
    const uint64_t indices =
        most_index_bytes(recipe, layout.count, count_values(tensor.dtype, tensor.shape));
    draft.reserved += varint_size(layout.count) + 1 + varint_size(indices) + indices;
  }
}

}  // namespace

uint64_t Policy::estimate(const Tensors& tensors, const Tensors* base, const Roles& roles) const {
  const Tensors named = checked(tensors);
  const auto opened = open_base(base, 1);
  check_keys(*this, [&] { return nameable(named, opened.get()); });
  std::vector<Draft> drafts = draft_all(named, opened.get(), roles, *this);
  const std::vector<size_t> owners = owners_of(drafts);
  std::vector<CodedEntry*> entries;
  for (Draft& draft : drafts) {
    if (draft.tiling.values() != 0 || draft.entry.tensor.positions)
      reserve(draft, drafts[owners[entries.size()]]);
    entries.push_back(&draft);
  }
  return packet_size(header_for(named, opened.get()), entries);
}

}  // namespace shoestring
