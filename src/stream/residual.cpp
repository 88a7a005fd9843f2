#include "stream/residual.h"

#include <algorithm>
#include <cmath>

#include "base/names.h"
#include "codecs/arithmetic.h"
#include "codecs/lossless/lossless.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

DType real_type_of(DType dtype) {
  return value_type(dtype) == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// sums += to - from, kept finite. A NaN or an infinity travels exactly, so it counts as nothing.
template <class Real>
void add_difference(DType dtype, const void* to, const void* from, size_t count, Real* sums) {
  Block to_scratch;
  Block from_scratch;
  add_finite_differences(as_real<Real>(dtype, to, count, to_scratch),
                         as_real<Real>(dtype, from, count, from_scratch), count, sums);
}

}  // namespace

bool has_residual(const Entry& entry) {
  return is_float(value_type(entry.tensor.dtype)) && !entry.is_statistic() &&
         !entry.tensor.positions && !entry.codec_row().is_sparse &&
         !is_extra_state(entry.tensor.name);
}

Residual::Residual(const Tensor& like) : tensor_{like.name, like.dtype, like.shape} {}

Residual Residual::in_place(const Tensor& sum) {
  Residual residual(sum);
  residual.reals_.reset(writable(sum), [](uint8_t* /*borrowed*/) {});
  residual.is_in_place_ = true;
  return residual;
}

DType Residual::real_type() const { return real_type_of(tensor_.dtype); }

Residual Residual::copy() const {
  Residual own = *this;
  own.reals_ =
      allocate_zeros<uint8_t>(count_values(tensor_.dtype, tensor_.shape) * size_of(real_type()));
  std::ranges::copy(bytes(), own.reals_.get());
  return own;
}

Values Residual::values() const {
  return is_open() ? Values(reals_.get(), size_of(real_type())) : Values();
}

std::span<uint8_t> Residual::bytes() const {
  const size_t count = is_open() ? count_values(tensor_.dtype, tensor_.shape) : 0;
  return {reals_.get(), count * size_of(real_type())};
}

void Residual::add_unsent(const Values& values, const DecodedTile& decoded, const Tile& tile) {
  with_real(real_type(), [&]<class Real>(Real) {
    Block scratch;
    tile.for_each_run([&](const Run& run) {
      const void* update = is_in_place_ ? zeros() : values.read(run.position, run.count, scratch);
      add_difference(value_type(tensor_.dtype), update, decoded[run], run.count,
                     reinterpret_cast<Real*>(reals_.get()) + run.position);
    });
  });
}

void Residual::add(DType dtype, const DecodedTile& decoded, const Tile& tile) {
  with_real(real_type(), [&]<class Real>(Real) {
    tile.for_each_run([&](const Run& run) {
      add_difference(dtype, decoded[run], zeros(), run.count,
                     reinterpret_cast<Real*>(reals_.get()) + run.position);
    });
  });
}

Bytes record_change(const Reference& reference, const DecodedTile& decoded, const Tile& tile) {
  return with_real(reference.dtype, [&]<class Real>(Real) {
    const auto change = allocate_zeros<Real>(tile.count);
    Block scratch;
    tile.for_each_run([&](const Run& run) {
      add_difference(reference.dtype, decoded[run],
                     reference.base.read(run.position, run.count, scratch), run.count,
                     &change[run.offset]);
    });
    Update update;
    update.reference.dtype = real_type_of(reference.dtype);
    update.values = Values(change.get(), sizeof(Real));
    return lossless_codec().encode(update, tile.detached(), 1);
  });
}

}  // namespace shoestring
