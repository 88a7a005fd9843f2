// The two factors that open the payload of a "lowrank" entry.
#pragma once

#include <cstddef>
#include <memory>

#include "codecs/lowrank/product.h"
#include "codecs/lowrank/subspace.h"
#include "codecs/tiling.h"

namespace shoestring {

// The product's unit is a power of two within these bounds.
inline constexpr int kMaxProductExponent = 960;

struct CodedFactors {
  Bytes bytes;
  std::shared_ptr<const Product> product;
  // Of the differences less the product, in the subspace's units. Sums in floats leave it off by up
  // to a millionth of the whole energy.
  double energy_left;
};

// Codes the first `rank` components. An error of `step` in any one value of a factor adds the
// square of that to the error of the product.
CodedFactors encode_factors(const Subspace& subspace, size_t rank, double step, bool prefers_speed);

// Both take untrusted bytes, and throw CorruptPacket.
size_t read_rank(ByteSpan bytes, const Tiling& tiling);
std::shared_ptr<const Product> decode_factors(ByteSpan bytes, const Tiling& tiling);

}  // namespace shoestring
