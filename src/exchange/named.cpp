#include "exchange/named.h"

#include <cfloat>
#include <map>
#include <numeric>
#include <tuple>

#include "base/dtype.h"
#include "base/text.h"
#include "exchange/top_k.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

bool is_coded(const Draft& draft) {
  return draft.recipe.is_named() && !draft.entry.tied_to &&
         (draft.changed || draft.entry.tensor.positions);
}

}  // namespace

std::vector<size_t> owners_of(std::span<const Draft> drafts) {
  std::vector<size_t> owners(drafts.size());
  std::iota(owners.begin(), owners.end(), 0);
  NameIndex names;
  for (size_t i = 0; i < drafts.size(); ++i) {
    if (drafts[i].recipe.selection != Selection::kLike) continue;
    for (size_t j = names.size(); j < drafts.size(); ++j)
      names.emplace(drafts[j].entry.tensor.name, j);
    const Tensor& tensor = drafts[i].entry.tensor;
    const auto refuse = [&](const std::string& why) {
      throw Error("tensor " + quote(tensor.name) + " takes the indices of " +
                  quote(drafts[i].recipe.owner) + ", which " + why);
    };
    const auto found = names.find(drafts[i].recipe.owner);
    if (found == names.end()) refuse("is not in the packet");
    const Draft& owner = drafts[owners[i] = found->second];
    if (owner.recipe.selection == Selection::kLike) refuse("has none of its own");
    if (owner.entry.tensor.positions) refuse("is sparse");
    if (owner.entry.tensor.shape != tensor.shape ||
        owner.tiling.values() != drafts[i].tiling.values()) {
      refuse("is " + describe(owner.entry.tensor.dtype, owner.entry.tensor.shape) + ", not " +
             describe(tensor.dtype, tensor.shape));
    }
  }
  return owners;
}

NamedDrafts::NamedDrafts(Drafts drafts, std::vector<size_t> owners, int threads)
    : drafts_(drafts),
      owners_(std::move(owners)),
      threads_(threads),
      positions_(drafts.size()),
      variants_(drafts.size()) {
  for (size_t& owner : owners_) owner = drafts[owner]->entry.tied_to.value_or(owner);
  for (size_t i = 0; i < drafts.size(); ++i) {
    const Draft& draft = *drafts[i];
    const bool is_in_floats =
        find_codec(draft.recipe.codec).lossy || draft.recipe.selection == Selection::kTopK;
    if (draft.recipe.is_named() && is_in_floats && draft.peak > FLT_MAX) {
      throw Error("tensor " + quote(draft.entry.tensor.name) + " has a difference of " +
                  describe(draft.peak) + ", but " + quote(draft.recipe.text) +
                  " works in float32; use auto or raw");
    }
    if (const auto& indices = draft.recipe.indices; indices && !draft.entry.tensor.positions) {
      positions_[i] =
          std::make_shared<const Positions>(value_positions(draft.entry.tensor.dtype, *indices));
    }
  }
  select_largest();
  for (size_t i = 0; i < drafts.size(); ++i) {
    if (positions_[i] || !drafts[i]->recipe.top_k.is_upstream) continue;
    Positions every(drafts[i]->tiling.values());
    std::iota(every.begin(), every.end(), 0);
    positions_[i] = std::make_shared<const Positions>(std::move(every));
    drafts[i]->recipe.selection = Selection::kTopK;
  }
  for (size_t i = 0; i < drafts.size(); ++i) positions_[i] = positions_[owners_[i]];
  for_each_draft(drafts, threads, [&](size_t i, int /*threads*/) {
    if (is_coded(*drafts[i])) reserve(i);
  });
}

Source NamedDrafts::source_of(size_t index, int threads) const {
  const Draft& draft = *drafts_[index];
  const Positions* positions = positions_[index].get();
  const std::optional<size_t> selected =
      positions != nullptr ? std::optional(positions->size()) : std::nullopt;
  return {draft.update, positions,
          layout_of(stored_part(draft.entry.tensor), variants_[index], selected), draft.peak,
          threads};
}

void NamedDrafts::select_largest() {
  const auto select = [&](std::span<const size_t> group, int threads) {
    const Recipe& recipe = drafts_[group[0]]->recipe;
    std::vector<Source> sources;
    size_t values = 0;
    for (const size_t i : group) values += sources.emplace_back(source_of(i, threads)).layout.count;
    const bool takes_all = recipe.selection == Selection::kNonzero;
    std::vector<Positions> found =
        find_largest(sources, takes_all ? values : recipe.top_k.kept_of(values));
    for (size_t i = 0; i < group.size(); ++i) {
      if (found[i].size() == sources[i].layout.count) continue;
      positions_[group[i]] = std::make_shared<const Positions>(std::move(found[i]));
    }
  };
  const auto searches = [](const Draft& draft) {
    const Selection selection = draft.recipe.selection;
    return !draft.entry.tied_to &&
           (selection == Selection::kTopK || selection == Selection::kNonzero);
  };

  std::map<std::tuple<double, CodecId, Role>, std::vector<size_t>> groups;
  for (size_t i = 0; i < drafts_.size(); ++i) {
    const Draft& draft = *drafts_[i];
    if (!searches(draft) || !draft.recipe.top_k.is_global) continue;
    groups[{draft.recipe.top_k.dropped(), draft.recipe.codec, draft.entry.role}].push_back(i);
  }
  for (const auto& [key, group] : groups) select(group, threads_);
  for_each_draft(drafts_, threads_, [&](size_t i, int threads) {
    if (searches(*drafts_[i]) && !drafts_[i]->recipe.top_k.is_global) select({&i, 1}, threads);
  });
}

void NamedDrafts::reserve(size_t index) {
  Draft& draft = *drafts_[index];
  const Recipe& recipe = draft.recipe;
  const Positions* indices =
      draft.entry.tensor.positions ? draft.entry.tensor.positions.get() : positions_[index].get();
  Head head{indices != nullptr ? recipe.selection : Selection::kAll};
  if (head.selection == Selection::kLike) {
    head.owner = owners_[index];
    // An owner that is as its base sends no indices.
    if (!is_coded(*drafts_[head.owner])) head.selection = Selection::kIndices;
  }
  Bytes stream;
  if (indices != nullptr && head.has_indices()) {
    head.count = indices->size();
    head.code = recipe.top_k.is_upstream ? GolombCode::nominal(recipe.top_k.dropped())
                                         : GolombCode::fitted(*indices);
    head.indices = stream = head.code.write(*indices);
  }

  variants_[index] = find_codec(recipe.codec).value_codec().adapt(recipe.variant, draft.peak);
  const CodecRow& codec = codec_for(recipe, source_of(index, 1).layout);
  if (!codec.lossy) variants_[index] = Variant::kUsual;
  head.variant = variants_[index];
  draft.entry.codec = codec.id;
  draft.head = write_head(head);
  draft.reserved = codec.value_codec().size(source_of(index, 1).layout);
}

void NamedDrafts::write(std::span<uint8_t* const> rooms) const {
  for_each_draft(drafts_, threads_, [&](size_t i, int threads) {
    if (is_coded(*drafts_[i])) write(i, rooms[i], threads);
  });
}

void NamedDrafts::write(size_t index, uint8_t* room, int threads) const {
  const ValueCodec& codec = find_codec(drafts_[index]->entry.codec).value_codec();
  const Source source = source_of(index, threads);
  codec.encode(source, room, room + codec.side_size(source.layout));
}

}  // namespace shoestring
