// The leading singular vectors of an update, by randomized subspace iteration.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "codecs/lowrank/matrix.h"
#include "codecs/tiling.h"
#include "codecs/update.h"

namespace shoestring {

enum Axis : uint8_t { kRows, kColumns };

// The differences, in units of 2^exponent, are close to the sum over the components k of
// strengths[k] times the outer product of column k of both `vectors`.
struct Subspace {
  int exponent = 0;
  double energy = 0;              // of all the differences
  std::vector<double> strengths;  // descending, above 0
  std::array<Matrix, 2> vectors;  // by Axis; orthonormal, and may have further columns
};

// At most `size` components, a multiple of kPanel. `peak` is the largest difference. Gives nothing,
// after one quick pass, if the rows are no more alike than random ones.
std::unique_ptr<const Subspace> find_subspace(const Update& update, const Tiling& tiling,
                                              double peak, size_t size, int threads);

}  // namespace shoestring
