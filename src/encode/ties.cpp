#include "encode/ties.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "base/dtype.h"
#include "base/hash.h"
#include "budget/magnitudes.h"

namespace shoestring {
namespace {

bool equal(const TensorJob& one, const TensorJob& other) {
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

// Equal jobs have equal signatures, and unequal ones seldom do.
auto signature(const TensorJob& job) {
  const size_t count = std::min(kBlock, job.tiling.values());
  Block scratch;
  const auto* start = static_cast<const uint8_t*>(job.update.values.read(0, count, scratch));
  return std::tuple(hash({start, count * size_of(job.update.reference.dtype)}),
                    job.may_be_lossy() ? job.survey.peak : 0, job.entry.tensor.dtype,
                    job.entry.tensor.shape);
}

}  // namespace

void tie_equal_jobs(Jobs jobs) {
  // The cap on candidates keeps time linear when many tensors are nearly alike.
  constexpr size_t kMaxCandidates = 16;
  std::map<decltype(signature(*jobs[0])), std::vector<size_t>> seen;
  for (size_t index = 0; index < jobs.size(); ++index) {
    TensorJob& job = *jobs[index];
    if (!job.survey.is_changed || job.entry.tensor.positions) continue;
    std::vector<size_t>& candidates = seen[signature(job)];
    const auto twin = std::ranges::find_if(
        candidates, [&](size_t candidate) { return equal(*jobs[candidate], job); });
    if (twin != candidates.end()) {
      job.entry.tied_to = *twin;
      jobs[*twin]->weighting.uses += 1;
    } else if (candidates.size() < kMaxCandidates) {
      candidates.push_back(index);
    }
  }
}

}  // namespace shoestring
