// Measuring how much of an update its packet lacks.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "budget/job.h"
#include "decode/decoder.h"

namespace shoestring {

class ErrorMeter {
 public:
  // Gives a run of what the receiver holds, where it lies or in `scratch`.
  using Reader = std::function<const void*(const Run& run, Block& scratch)>;

  // For jobs that have `reports_error`, and the tiles of their packet. All must outlive this.
  ErrorMeter(std::span<const TensorJob> jobs, const Decoder& decoder,
             std::span<const CodedTile> tiles);

  // Whether the tile may have any error, and is not tied to another.
  bool needs(size_t tile) const;
  // Threads may call it at once for different tiles.
  void measure(size_t tile, const Reader& received);

  // As `Sender::error`, once all tiles that it needs are measured.
  double relative_error() const;

 private:
  std::span<const TensorJob> jobs_;
  const Decoder& decoder_;
  std::span<const CodedTile> tiles_;
  std::vector<double> errors_;  // Euclidean, for each tile
};

}  // namespace shoestring
