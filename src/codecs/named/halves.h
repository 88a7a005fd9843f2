// What the 16-bit codecs share.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/dtype.h"
#include "codecs/named/value_codec.h"
#include "kernels/convert.h"

namespace shoestring {

class HalfCodec : public ValueCodec {
 public:
  size_t code_size(DType /*dtype*/) const final { return 2; }
};

// At most kBlock values times `scale`, kept within the range of `dtype`.
inline void write_scaled_halves(DType dtype, const float* values, float scale, size_t count,
                                uint8_t* codes) {
  const auto max = static_cast<float>(traits(dtype).format.max);
  alignas(64) std::array<float, kBlock> scaled;
  for (size_t i = 0; i < count; ++i) scaled[i] = std::min(std::max(values[i] * scale, -max), max);
  narrow(dtype, scaled.data(), count, codes);
}

}  // namespace shoestring
