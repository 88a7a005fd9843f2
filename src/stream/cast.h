// Publishing a model in another dtype than it is trained in.
#pragma once

#include <span>

#include "budget/job.h"
#include "shoestring/publisher.h"

namespace shoestring {

bool can_cast(DType from, DType to);

// Has each job whose source is of another dtype read that source, and cast it as it goes.
void cast_sources(std::span<const Tensor* const> sources, std::span<TensorJob> jobs);

// As `copy_of`, in the dtypes that the options ask for. `named` comes from `checked`. Throws Error.
Tensors cast_copy_of(const Tensors& named, const PublishOptions& options);

}  // namespace shoestring
