// What a tile's levels are counted from: the base, plus the prediction if there is one.
#pragma once

#include <cstddef>

#include "base/memory.h"
#include "codecs/auto/prediction.h"
#include "codecs/tiling.h"
#include "codecs/update.h"

namespace shoestring {

class Baseline {
 public:
  Baseline(const Reference& reference, const Prediction* prediction, const Tile& tile);

  bool has_prediction() const { return prediction_ != nullptr; }

  // Returns `base`, the base of this run, or else `room` after writing the sum there. Runs must
  // come in order.
  const void* of(const Run& run, const void* base, void* room);

 private:
  const float* predicted_row(size_t row);

  const Reference& reference_;
  const Prediction* prediction_;
  Tile tile_;
  // The prediction is made a band of rows at a time, widened to whole panels.
  size_t margin_ = 0;
  size_t stride_ = 0;
  size_t band_first_ = 0;
  size_t band_end_ = 0;
  AlignedVector<float> band_;
};

}  // namespace shoestring
