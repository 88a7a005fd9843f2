// How large each piece of a bucket is taken to be, which decides how much its error counts.
#pragma once

#include <cfloat>
#include <span>
#include <vector>

#include "collective/shares.h"

namespace shoestring {

// By share and piece. A piece with 0 is not sent, and the error of a smaller one counts for more.
using Magnitudes = std::vector<std::vector<double>>;

// For a piece that is to be sent although this rank had nothing in it.
inline constexpr double kUnknownMagnitude = DBL_MIN;

// Takes the gradients before their residual is added.
Magnitudes measure_gradients(const Bucket& bucket, std::span<const float> gradients);

// Takes the moves with their residual. A piece of the usual size gets 1.
Magnitudes measure_moves(const Bucket& bucket, std::span<const float> moves);

// Whether the piece is a matrix whose rows have mostly made one and the same move. Under Adam,
// those of a language model's head do while their words do not occur. Sparse packets would send
// that value by value, in jumps that wreck the rows, where factors send it at once.
bool is_drifting(const Piece& piece, std::span<const float> moves);

}  // namespace shoestring
