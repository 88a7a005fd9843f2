// Arithmetic on whole tensors of any dtype, for the code around packets.
#pragma once

#include <span>

#include "shoestring/tensor.h"

namespace shoestring {

// The Euclidean distance from the floating-point tensors to those of their names in `others`, or
// with nullptr to zero. Values that are not finite on either side do not count. The two sides may
// differ in dtype. Throws Error if a name is missing, or has another shape.
double distance(const Tensors& tensors, const Tensors* others = nullptr, int threads = 1);

// The weighted mean of dense tensors of one dtype and shape, rounded to that dtype as an
// Aggregator's is. A value that is not finite is left out; where all are, the first tensor's stays.
// Throws Error unless each tensor has a finite weight above 0.
Tensor average(std::span<const Tensor> tensors, std::span<const double> weights);

}  // namespace shoestring
