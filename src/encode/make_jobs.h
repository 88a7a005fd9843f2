// Giving each tensor its twin in the base, its role and its recipe.
#pragma once

#include <vector>

#include "budget/job.h"
#include "encode/twins.h"
#include "shoestring/options.h"

namespace shoestring {

// One for each of `tensors`, which comes from `checked`. For a checkpoint, where `missing` is not
// kRefused, there is also one for each rim, and an optimizer's state is told by its names. Throws
// WrongBase and Error.
std::vector<TensorJob> make_jobs(const Tensors& tensors, const IndexedBase* base,
                                 const Roles& roles, const Policy& policy,
                                 MissingFromBase missing = MissingFromBase::kRefused);

// The tensors that a policy may name: these, and those of the base that they leave out.
std::vector<Tensor> nameable(const Tensors& tensors, const IndexedBase* base);

}  // namespace shoestring
