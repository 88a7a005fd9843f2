// The running weighted mean of one tensor.
#pragma once

#include <cstddef>
#include <memory>

#include "codecs/codec.h"
#include "shoestring/aggregator.h"

namespace shoestring {

// Takes decoded values, which must be finite where they differ from the base. Calls for different
// tiles may run at once.
class Mean {
 public:
  virtual ~Mean() = default;

  // Called once for each sender of the tensor, before its values.
  virtual void begin(double weight, bool nonnegative) = 0;

  virtual void add(const Run& run, const void* values, const void* base) = 0;
  // Only tensors of floats get these.
  virtual void add(const Changes& changes) = 0;

  // Writes a run of the mean, given the weight of all senders of any tensor. Returns whether it
  // stayed finite.
  virtual bool finish(const Run& run, const void* base, double total_weight, void* out) const = 0;
};

std::unique_ptr<Mean> make_mean(const Tensor& like, Divisor divisor);

}  // namespace shoestring
