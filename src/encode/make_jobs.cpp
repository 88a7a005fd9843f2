#include "encode/make_jobs.h"

#include <utility>

#include "base/dtype.h"
#include "base/resizing.h"
#include "policy/optimizer_state.h"
#include "policy/roles.h"
#include "policy/rule.h"

namespace shoestring {
namespace {

TensorJob job_of(Entry entry, const IndexedBase* base) {
  Tensor& tensor = entry.tensor;
  Reference reference{value_type(tensor.dtype)};
  if (entry.slot) {
    Tensor twin = (*base)[*entry.slot];
    entry.has_own_name = twin.name != tensor.name;
    if (twin.shape != tensor.shape) {
      entry.whole_shape = tensor.shape;
      tensor = crop(tensor, common_shape(tensor.shape, twin.shape));
      twin = crop(twin, tensor.shape);
    }
    if (!tensor.positions) reference.base = Values(twin);
  }
  Update update{std::move(reference), Values(stored_part(tensor))};
  return {std::move(entry), std::move(update)};
}

void keep_exact(TensorJob& job, const char* why) {
  job.recipe = parse_recipe("lossless");
  job.why_exact = why;
}

}  // namespace

std::vector<TensorJob> make_jobs(const Tensors& tensors, const IndexedBase* base,
                                 const Roles& roles, const Policy& policy,
                                 MissingFromBase missing) {
  const size_t count = tensors.items.size();
  const bool is_checkpoint = missing != MissingFromBase::kRefused;
  const auto twins =
      base ? find_twins(tensors, *base, missing) : std::vector<std::optional<size_t>>(count);
  const std::vector<Role> assigned = assign_roles(roles, tensors, base);
  std::vector<TensorJob> jobs;
  jobs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = tensors.items[i];
    Entry entry{.tensor = tensor, .slot = twins[i], .role = assigned[i]};
    StateKind state = is_checkpoint ? classify_state(tensor.name) : StateKind::kNone;
    // A role of the caller's frees other state to be coded as weights are, but never a moment.
    const bool has_role = is_given(roles, tensor.name);
    if (has_role && !is_moment(state)) state = StateKind::kNone;
    if (state != StateKind::kNone && !has_role) entry.role = Role::kOptimizer;
    const Recipe recipe =
        recipe_for(policy, entry, i, /*is_optimizer_state=*/state != StateKind::kNone);
    // A selection's indices count the elements of the whole tensor.
    if (entry.slot && recipe.is_named() && (*base)[*entry.slot].shape != tensor.shape)
      entry.slot = std::nullopt;

    TensorJob& job = jobs.emplace_back(job_of(std::move(entry), base));
    job.recipe = recipe;
    if (is_extra_state(tensor.name) && !tensor.positions) {
      keep_exact(job, "is a layer's extra state");
    } else if (recipe.is_auto() && base && !job.entry.slot) {
      keep_exact(job, "has no twin in the base");
    } else if (recipe.is_auto() && state == StateKind::kOther) {
      keep_exact(job, "is an optimizer's state of an unknown kind, and was given no role");
    }
    if (job.entry.tensor.size() == tensor.size()) continue;
    Entry rim{.tensor = cut_rim(tensor, job.entry.tensor.shape), .role = job.entry.role};
    rim.is_rim = true;
    keep_exact(jobs.emplace_back(job_of(std::move(rim), nullptr)),
               "has rows or columns that the base lacks");
  }
  return jobs;
}

std::vector<Tensor> nameable(const Tensors& tensors, const IndexedBase* base) {
  std::vector<Tensor> found = tensors.items;
  if (base == nullptr) return found;
  std::vector<bool> is_twin(base->tensors().items.size());
  for (const Tensor& tensor : tensors.items) {
    if (const std::optional<size_t> slot = base->find(tensor.name)) is_twin[*slot] = true;
  }
  for (size_t slot = 0; slot < is_twin.size(); ++slot) {
    if (!is_twin[slot]) found.push_back((*base)[slot]);
  }
  return found;
}

}  // namespace shoestring
