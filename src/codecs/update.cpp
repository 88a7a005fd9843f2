#include "codecs/update.h"

#include <utility>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/logarithms.h"

namespace shoestring {

Reference in_domain(Reference reference) {
  const Domain domain = std::exchange(reference.domain, {});
  if (domain.ignores_base) reference.base = {};
  if (!domain.log_offset) return reference;
  if (reference.base.present()) reference.base = logarithms_of(reference.base, reference.dtype, 0);
  reference.dtype = DType::kFloat32;
  reference.nonnegative = false;
  return reference;
}

void UpdateReader::read(const Run& run) {
  values = update_.values.read(run.position, run.count, values_scratch_);
  base = update_.reference.base.read(run.position, run.count, base_scratch_);
  add_residual(update_.residual.read(run.position, run.count, residual_scratch_), run.count);
}

void UpdateReader::gather(const size_t* positions, size_t count) {
  values = update_.values.gather(positions, count, values_scratch_);
  base = update_.reference.base.gather(positions, count, base_scratch_);
  add_residual(update_.residual.gather(positions, count, residual_scratch_), count);
}

void UpdateReader::add_residual(const void* residual, size_t count) {
  goal = values;
  if (!update_.residual.present()) return;

  const DType dtype = update_.reference.dtype;
  const bool nonnegative = update_.reference.nonnegative;
  void* sums = goal_scratch_.data();
  if (dtype == DType::kFloat64) {
    displace(nonnegative, static_cast<const double*>(values), static_cast<const double*>(residual),
             count, static_cast<double*>(sums));
  } else {
    displace(dtype, nonnegative, values, static_cast<const float*>(residual), 1, count, sums);
  }
  goal = sums;

  if (update_.finite) return;
  const size_t size = size_of(dtype);
  for (size_t i = 0; i < count; ++i) {
    if (!is_finite(dtype, values, i)) store_word(load_word(values, size, i), sums, size, i);
  }
}

}  // namespace shoestring
