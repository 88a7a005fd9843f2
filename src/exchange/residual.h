// What error feedback still owes of one tensor.
#pragma once

#include <cstddef>
#include <vector>

#include "base/memory.h"
#include "base/values.h"
#include "codecs/decode.h"
#include "codecs/update.h"
#include "packet/read.h"

namespace shoestring {

// Running statistics have none. They are estimated afresh from the receiver's values, so the next
// difference already holds what was missed, and counting it twice would drive variances to zero.
// Nor do sparse tensors, which are exact and may be too large to hold densely.
bool has_residual(const Entry& entry);

// Kept as float32, or as float64 for a float64 tensor. Calls on different tiles may run at once.
class Residual {
 public:
  explicit Residual(const Tensor& like);

  // The name, dtype and shape.
  const Tensor& tensor() const { return tensor_; }
  DType real_type() const;

  // A residual takes no memory and reads as absent until it is opened, which must come before it is
  // changed.
  void open();
  bool is_open() const { return reals_ != nullptr; }
  Values values() const;
  std::span<uint8_t> bytes() const;

  // Comes before the shortfall of an entry's tiles. Opens the residual if there can be any.
  void expect(const ReadEntry& entry, bool is_finite);

  // Adds what `decoded` falls short of `values`.
  void keep_shortfall(const Values& values, const DecodedTile& decoded, const Tile& tile);

  // Adds a tile of finite values of `dtype`.
  void add(DType dtype, const DecodedTile& decoded, const Tile& tile);

  // The tensor has had negative values. If it has none later, say as a gradient of zeros, that is
  // chance, and must not hold back the negative part of the residual.
  bool is_signed = false;

 private:
  Tensor tensor_;
  Buffer<uint8_t> reals_;
};

// What `decoded` adds to the base, as Reals in a lossless tile with no base.
Bytes record_change(const Reference& reference, const DecodedTile& decoded, const Tile& tile);

}  // namespace shoestring
