#include "codecs/auto/baseline.h"

#include <algorithm>

#include "base/dtype.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

constexpr size_t kBandRows = 16;

}  // namespace

Baseline::Baseline(const Reference& reference, const Prediction* prediction, const Tile& tile)
    : reference_(reference), prediction_(prediction), tile_(tile) {
  if (!has_prediction()) return;
  margin_ = tile.first_column() % kPanel;
  // The extra panel keeps the rows of a band from competing for the same cache lines.
  stride_ = round_up(margin_ + tile.width, kPanel) + kPanel;
  band_.resize(kBandRows * stride_);
}

const void* Baseline::of(const Run& run, const void* base, void* room) {
  if (!has_prediction()) return base;
  const size_t size = size_of(reference_.dtype);
  for (size_t done = 0, row = run.offset / tile_.width; done < run.count; done += tile_.width) {
    displace(reference_.dtype, reference_.nonnegative,
             static_cast<const uint8_t*>(base) + (done * size), predicted_row(row++),
             prediction_->unit(), std::min(tile_.width, run.count - done),
             static_cast<uint8_t*>(room) + (done * size));
  }
  return room;
}

const float* Baseline::predicted_row(size_t row) {
  if (row >= band_end_) {
    band_first_ = row;
    band_end_ = std::min(row + kBandRows, tile_.rows());
    prediction_->compute(tile_.first_row() + row, band_end_ - row, tile_.first_column() - margin_,
                         stride_ - kPanel, {band_.data(), stride_});
  }
  return &band_[((row - band_first_) * stride_) + margin_];
}

}  // namespace shoestring
