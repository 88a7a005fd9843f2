// Coding every token of a grid by vectorised rANS, with a table for each context.
#pragma once

#include <cstdint>

#include "base/memory.h"
#include "codecs/auto/contexts.h"
#include "codecs/auto/grid.h"
#include "kernels/range_coder.h"
#include "kernels/raw_bits.h"

namespace shoestring {

void write_dense(RangeEncoder& out, const Grid& grid, const Contexts& contexts);

class DenseReader {
 public:
  DenseReader(RangeDecoder& in, const Tile& tile, const Contexts& contexts, Centroids centroids);

  // Gives the values of each run in turn, in steps.
  void read(const Run& run, float* steps);
  void finish() const { low_bits_.finish(); }

 private:
  Buffer<uint8_t> tokens_;
  BitReader low_bits_;
  Centroids centroids_;
};

}  // namespace shoestring
