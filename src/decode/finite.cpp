#include "decode/finite.h"

#include "base/text.h"
#include "codecs/arithmetic.h"
#include "kernels/difference.h"
#include "shoestring/error.h"

namespace shoestring {

void check_finite(const std::string& name, DType dtype, const void* values, const void* base,
                  size_t count, bool strict) {
  const bool all_finite = with_real(dtype, [&]<class Real>(Real) {
    Block values_scratch;
    Block base_scratch;
    return scan(as_real<Real>(dtype, values, count, values_scratch),
                as_real<Real>(dtype, base, count, base_scratch), count)
        .finite;
  });
  if (all_finite) return;

  const size_t size = size_of(dtype);
  for (size_t i = 0; i < count; ++i) {
    if (load_word(values, size, i) == load_word(base, size, i)) continue;
    if (!is_finite(dtype, values, i)) {
      throw NonFinite("tensor " + quote(name) + " holds a NaN or an infinity; skip this update");
    }
    if (strict && !is_finite(dtype, base, i)) {
      throw NonFinite("tensor " + quote(name) + " changes a value that is NaN or infinite in the " +
                      "base, so there is no difference to average; repair the base first");
    }
  }
}

}  // namespace shoestring
