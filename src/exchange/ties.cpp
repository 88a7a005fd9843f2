#include "exchange/ties.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "base/dtype.h"
#include "base/hash.h"
#include "exchange/magnitudes.h"

namespace shoestring {
namespace {

bool equal(const Draft& one, const Draft& other) {
  const size_t count = one.tiling.values();
  return one.recipe.text == other.recipe.text && one.recipe.owner == other.recipe.owner &&
         one.recipe.indices == other.recipe.indices &&
         one.entry.nonnegative == other.entry.nonnegative &&
         classify_magnitude(one) == classify_magnitude(other) &&
         one.entry.slot.has_value() == other.entry.slot.has_value() &&
         are_equal(one.update.values, other.update.values, count) &&
         are_equal(one.update.reference.base, other.update.reference.base, count) &&
         are_equal(one.update.residual, other.update.residual, count);
}

// Equal drafts have equal signatures, and unequal ones seldom do.
auto signature(const Draft& draft) {
  const size_t count = std::min(kBlock, draft.tiling.values());
  Block scratch;
  const auto* start = static_cast<const uint8_t*>(draft.update.values.read(0, count, scratch));
  return std::tuple(hash({start, count * size_of(draft.update.reference.dtype)}),
                    draft.is_negotiable() ? draft.peak : 0, draft.entry.tensor.dtype,
                    draft.entry.tensor.shape);
}

}  // namespace

void tie_equal_drafts(Drafts drafts) {
  // The cap on candidates keeps time linear when many tensors are nearly alike.
  constexpr size_t kMaxCandidates = 16;
  std::map<decltype(signature(*drafts[0])), std::vector<size_t>> seen;
  for (size_t index = 0; index < drafts.size(); ++index) {
    Draft& draft = *drafts[index];
    if (!draft.changed || draft.entry.tensor.positions) continue;
    std::vector<size_t>& candidates = seen[signature(draft)];
    const auto twin = std::ranges::find_if(
        candidates, [&](size_t candidate) { return equal(*drafts[candidate], draft); });
    if (twin != candidates.end()) {
      draft.entry.tied_to = *twin;
      drafts[*twin]->uses += 1;
    } else if (candidates.size() < kMaxCandidates) {
      candidates.push_back(index);
    }
  }
}

}  // namespace shoestring
