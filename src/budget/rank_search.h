// Choosing each tensor's rank and steps, all at one price of a bit.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "budget/job.h"

namespace shoestring {

struct Factoring {
  std::vector<double> steps;  // for each job's tiles
  bool is_clear_gain;         // over no factors, by more than forecasts could be off
};

// Gives factors to those of the cleared jobs that gain from them, and surveys what they leave.
// Together with tiles they are to fill `limit` bytes, which the factors are sure to fit. Or, given
// `error` in the units of `squared_error`, they are to come just under that.
//
// Returns nothing if no job gains.
std::optional<Factoring> add_factors(Jobs jobs, uint64_t limit, std::optional<double> error,
                                     int threads);

}  // namespace shoestring
