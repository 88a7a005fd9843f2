// How far a value lies from its base, in units in the last place.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tokens.h"
#include "shoestring/tensor.h"

namespace shoestring {

// A bijection between values and signed distances, given the base. For floats, a distance is
// positive away from zero. The lowest `shift` bits of each value must be those of its base.
struct UlpDistance {
  DType dtype;
  int shift;

  // A Distance is int64_t or, for values of at most four bytes, int32_t.
  template <class Distance>
  void measure(const void* values, const void* base, size_t count, Distance* distances) const;
  template <class Distance>
  void move(const void* base, const Distance* distances, size_t count, void* values) const;
};

}  // namespace shoestring
