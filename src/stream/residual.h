// What earlier packets have left unsent of one tensor.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/memory.h"
#include "base/values.h"
#include "codecs/decode.h"
#include "codecs/update.h"
#include "packet/packet.h"

namespace shoestring {

// Running statistics have none. They are estimated afresh from the receiver's values, so the next
// difference already holds what was missed, and counting it twice would drive variances to zero.
// Nor do sparse tensors, which are exact and may be too large to hold densely, or extra state.
bool has_residual(const Entry& entry);

// Kept as float32, or as float64 for a float64 tensor. Calls on different tiles may run at once.
class Residual {
 public:
  explicit Residual(const Tensor& like);

  // For a writable row-major tensor of Reals that holds an update plus its residual already. What
  // the packet lacks then takes their place.
  static Residual in_place(const Tensor& sum);
  bool is_in_place() const { return is_in_place_; }

  // The name, dtype and shape.
  const Tensor& tensor() const { return tensor_; }
  DType real_type() const;

  // A residual takes no memory and reads as absent until it is opened. It must be, and must have
  // its memory to itself, before it is changed.
  void open() { reals_ = copy().reals_; }
  // An open one with these values in memory of its own.
  Residual copy() const;
  // Holds the other's values from now on, as a tied tensor's residual does.
  void share(const Residual& other) { reals_ = other.reals_; }
  // How many residuals hold this one's memory.
  size_t holders() const { return static_cast<size_t>(reals_.use_count()); }
  bool is_open() const { return reals_ != nullptr; }
  Values values() const;
  std::span<uint8_t> bytes() const;

  // Adds `values` less `decoded`.
  void add_unsent(const Values& values, const DecodedTile& decoded, const Tile& tile);

  // Adds a tile of finite values of `dtype`.
  void add(DType dtype, const DecodedTile& decoded, const Tile& tile);

  // The tensor has had negative values. If it has none later, say as a gradient of zeros, that is
  // chance, and must not hold back the negative part of the residual.
  bool is_signed = false;

 private:
  Tensor tensor_;
  std::shared_ptr<uint8_t[]> reals_;
  bool is_in_place_ = false;
};

// What `decoded` adds to the base, as Reals in a lossless tile with no base.
Bytes record_change(const Reference& reference, const DecodedTile& decoded, const Tile& tile);

}  // namespace shoestring
