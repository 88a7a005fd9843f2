// The interface of the field's named codecs.
//
// Each gives every value a code of one size, and may put side information about the whole tensor in
// front. So its size is known before any value is read, and any stretch can be decoded on its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "codecs/named/source.h"

namespace shoestring {

// Writes `count` values from the `first` on, at most kBlock. A lossy codec's are float32
// differences from the base, and `raw`'s are the tensor's own. Threads may call it at once.
using ValueReader = std::function<void(size_t first, size_t count, void* out)>;

class ValueCodec {
 public:
  // In bytes, for each value.
  virtual size_t code_size(DType dtype) const = 0;
  virtual size_t side_size(const Layout& layout) const = 0;
  size_t size(const Layout& layout) const {
    return side_size(layout) + (layout.count * code_size(layout.dtype));
  }

  virtual bool has(Variant variant) const { return variant != Variant::kScaled; }
  // The variant to use for differences whose largest magnitude is `peak`.
  virtual Variant adapt(Variant wanted, double /*peak*/) const { return wanted; }

  virtual void encode(const Source& source, uint8_t* side, uint8_t* codes) const = 0;

  // Takes untrusted bytes of the right sizes, which must outlive the result.
  virtual ValueReader open(const Layout& layout, const uint8_t* side,
                           const uint8_t* codes) const = 0;

 protected:
  ~ValueCodec() = default;  // trivial, so that each codec is a constant
};

}  // namespace shoestring
