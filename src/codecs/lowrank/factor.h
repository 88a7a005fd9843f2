// Quantizing and coding one factor. A value is its prediction plus a level times its component's
// step, modulo 2^16.
#pragma once

#include <cstddef>
#include <span>

#include "codecs/lowrank/matrix.h"
#include "codecs/lowrank/product.h"
#include "kernels/range_coder.h"

namespace shoestring {

// The largest step that can be written and is not above `wanted`, but at least 1.
double step_under(double wanted);

// Codes the first columns of `matrix`, each times its weight and with about its own of `steps`.
// Returns what that decodes to. No weighted line may be much longer than 2^14.
Factor write_factor(RangeEncoder& out, const Matrix& matrix, std::span<const double> weights,
                    std::span<const double> steps, bool prefers_speed);

Factor read_factor(RangeDecoder& in, size_t lines, size_t rank);

}  // namespace shoestring
