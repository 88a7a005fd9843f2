// Keeping track of how much of each tensor's updates gets sent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoestring/progress.h"

namespace shoestring {

// Sums of squares, for one round.
struct Energies {
  double update = 0;
  double offered = 0;  // that plus the residual, and what others have sent to an owner
  double unsent = 0;
};

// Of the values that are finite.
double energy_of(std::span<const float> values);

// Threads may note different rows at once.
class Gauge {
 public:
  // It has a row for each of these. A tensor may have several.
  explicit Gauge(std::span<const size_t> tensors);

  void note(size_t row, const Energies& energies);
  Progress read() const;

 private:
  struct Row {
    size_t tensor;
    uint64_t rounds = 0;
    Energies last{};
    Energies recent{};  // older rounds count less and less
  };
  std::vector<Row> rows_;
};

}  // namespace shoestring
