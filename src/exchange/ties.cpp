#include "exchange/ties.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <tuple>

#include "base/dtype.h"
#include "base/hash.h"

namespace shoestring {
namespace {

bool equal(const Values& one, const Values& other, size_t count, size_t size) {
  if (!one.present() && !other.present()) return true;
  if (one.contiguous() != nullptr && one.contiguous() == other.contiguous()) return true;
  Block one_scratch;
  Block other_scratch;
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t run = std::min(kBlock, count - first);
    if (std::memcmp(one.read(first, run, one_scratch), other.read(first, run, other_scratch),
                    run * size) != 0) {
      return false;
    }
  }
  return true;
}

bool equal(const Draft& one, const Draft& other) {
  const size_t count = one.tiling.values();
  const DType dtype = one.update.reference.dtype;
  const size_t real_size = with_real(dtype, [](auto real) { return sizeof(real); });
  return one.recipe.text == other.recipe.text && one.recipe.owner == other.recipe.owner &&
         one.recipe.indices == other.recipe.indices &&
         one.entry.nonnegative == other.entry.nonnegative &&
         equal(one.update.values, other.update.values, count, size_of(dtype)) &&
         equal(one.update.reference.base, other.update.reference.base, count, size_of(dtype)) &&
         equal(one.update.residual, other.update.residual, count, real_size);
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
