// CE-FedAvg's streams of indices.
#include "base/text.h"
#include "policy/recipe.h"
#include "shoestring/error.h"
#include "shoestring/interop.h"

namespace shoestring {
namespace {

GolombCode nominal_code(double dropped) {
  if (dropped >= 0 && dropped < 1) return GolombCode::nominal(dropped);
  throw Error("the share dropped must be at least 0 and under 1, not " + describe(dropped));
}

}  // namespace

GolombStream to_golomb(std::span<const uint64_t> indices, double dropped) {
  const GolombCode code = nominal_code(dropped);
  check_ascending(indices);
  return {code.write(indices), code.bits(indices), code.shift};
}

std::vector<uint64_t> from_golomb(ByteSpan bytes, size_t count, double dropped) {
  return nominal_code(dropped).read(bytes, count, UINT64_MAX);
}

}  // namespace shoestring
