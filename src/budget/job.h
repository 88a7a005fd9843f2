// A tensor on its way into a packet.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "codecs/auto/forecast.h"
#include "codecs/lowrank/product.h"
#include "packet/write.h"
#include "policy/recipe.h"

namespace shoestring {

// From this many values on, the encoder takes short cuts that cost a few percent of the bytes.
inline constexpr uint64_t kLargeValues = 1 << 21;

// What the one pass over a tensor's values has found. See survey.h.
struct Survey {
  bool is_changed = false;  // it differs from the base, residual included
  bool is_finite = true;    // as is its base
  bool has_negative = false;
  double peak = 0;    // the largest difference, residual included
  double length = 0;  // Euclidean, of the difference alone; only if the job `reports_error`

  // Only under a budget:
  double lossless_floor = 0;          // bytes that the lossless codec is unlikely to go under
  std::vector<Forecast> forecasts{};  // one for each tile
};

// How a tensor's error counts beside that of the others.
struct Weighting {
  double uses = 1;                  // by itself and the entries that are tied to it
  double scale = 1;                 // its error counts in this unit, so its step is in proportion
  double coarsest_step = HUGE_VAL;  // that a search may give its tiles, if that fits at all
};

// What the rank search has chosen. The bytes of the factors are the job's `context`.
struct LowRankPart {
  std::shared_ptr<const Product> product{};
  std::vector<Forecast> remainders{};  // of what it leaves of each tile, once that is surveyed
};

// Its output is the CodedEntry. Each pass before that fills a member of its own.
struct TensorJob : CodedEntry {
  TensorJob(Entry entry, Update update);

  // Whether a budget may cost it precision.
  bool may_be_lossy() const;
  bool is_exact() const { return !entry.codec_row().is_lossy; }
  // Whether at most one of its axes is longer than 1.
  bool is_vector() const;
  // Of its differences, roughly, once it has forecasts.
  double root_mean_square() const;

  // Also tells the codec and the entry whether the values are finite and nonnegative.
  void set_survey(Survey found);

  // A copy without factors or tiles.
  TensorJob uncoded() const;
  void drop_factors();
  void drop_forecasts();

  // The input:
  Update update;
  Recipe recipe;
  Tiling tiling;                    // of the values that it stores
  const char* why_exact = nullptr;  // if only the budget's rules keep it exact, why they do
  bool has_feedback = false;
  bool was_signed = false;     // it has had negative values in earlier packets
  bool reports_error = false;  // so the survey measures its length

  Survey survey;
  Weighting weighting;
  LowRankPart low_rank;
};

using Jobs = std::span<TensorJob* const>;

uint64_t cost_of(Jobs jobs);
uint64_t values_in(Jobs jobs);

// Runs of jobs that are coded together, to about `limit` bytes in all, so that memory does not
// grow with their number. A larger job is alone.
std::vector<Jobs> cut_into_batches(Jobs jobs, uint64_t limit);

// Calls `visit(index, threads)` for each job. Threads share a large one, and take small ones whole.
void for_each_job(Jobs jobs, int threads, const std::function<void(size_t, int)>& visit);

// Drops whatever the jobs hold, so that they cost nothing.
void clear(Jobs jobs);

}  // namespace shoestring
