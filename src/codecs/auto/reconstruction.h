// Turning a tile's decoded steps into values, and handing them to a sink.
#pragma once

#include <cstddef>

#include "base/bytes.h"
#include "codecs/auto/baseline.h"
#include "codecs/auto/walk.h"
#include "codecs/codec.h"

namespace shoestring {

class Reconstruction {
 public:
  Reconstruction(const Reference& reference, const Prediction* prediction, const Tile& tile,
                 double step, ByteSpan verbatim, Sink& sink);

  // Either every run in order, or the nonzeros once.
  void put(const Run& run, const float* steps);
  void put(const Nonzeros& nonzeros);

  void finish() const { verbatim_.expect_end(); }

 private:
  void put_spread_out(const Nonzeros& nonzeros);
  void put_over_prediction(const Nonzeros& nonzeros);
  void change(const Cell* cells, const float* steps, size_t count);

  const Reference& reference_;
  size_t size_;
  const Tile& tile_;
  double step_;
  ByteReader verbatim_;
  Sink& sink_;
  Baseline baseline_;
  Block base_scratch_;
  Block origin_scratch_;
  Block values_;
};

}  // namespace shoestring
