// A tensor on its way into a packet.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/auto/forecast.h"
#include "codecs/codec.h"
#include "encode/twins.h"
#include "packet/write.h"
#include "policy/rule.h"

namespace shoestring {

// From this many values on, the encoder takes short cuts that cost a few percent of the bytes.
inline constexpr uint64_t kLargeValues = 1 << 21;

struct TensorJob : CodedEntry {
  TensorJob(Entry entry, Update update);

  // Whether a budget may cost it precision.
  bool may_be_lossy() const;
  bool is_exact() const { return entry.codec == CodecId::kLossless; }
  // Whether at most one of its axes is longer than 1.
  bool is_vector() const;
  // Of its differences, roughly, once it has forecasts.
  double root_mean_square() const;

  // A copy without factors or tiles.
  TensorJob uncoded() const;
  void drop_factors();

  Update update;
  Recipe recipe;
  Tiling tiling;  // of the values that it stores

  // If only the budget's rules keep it exact, why they do.
  const char* why_exact = nullptr;

  bool has_feedback = false;
  bool was_signed = false;  // it has had negative values in earlier packets

  double uses = 1;                  // by itself and the entries that are tied to it
  double scale = 1;                 // its error counts in this unit, so its step is in proportion
  double coarsest_step = HUGE_VAL;  // that a search may give its tiles, if that fits at all

  // From the survey:
  bool changed = false;              // it differs from the base, residual included
  double peak = 0;                   // the largest difference
  double lossless_floor = 0;         // with a budget only, as are the forecasts
  std::vector<Forecast> forecasts;   // one for each tile
  std::vector<Forecast> remainders;  // the same for what its factors leave, once that is surveyed
};

// One for each of `tensors`, which comes from `checked`. If missing are admitted, there is also
// one for each rim, and an optimizer's state is told by its names. Throws WrongBase and Error.
std::vector<TensorJob> make_jobs(const Tensors& tensors, const Base* base, const Roles& roles,
                                 const Policy& policy,
                                 MissingFromBase missing = MissingFromBase::kRefused);

using Jobs = std::span<TensorJob* const>;

uint64_t cost_of(Jobs jobs);
uint64_t values_in(Jobs jobs);

// Runs of jobs that are coded together, to about `limit` bytes in all, so that memory does not
// grow with their number. A larger job is alone.
std::vector<Jobs> cut_into_batches(Jobs jobs, uint64_t limit);

// One tile of a job: the unit of work.
struct TileJob {
  TensorJob* job;
  size_t index;

  Tile tile() const { return job->tiling[index]; }
  Bytes& bytes() const { return job->tiles[index]; }
  // What is left to code is seldom larger than this, and never if there are no factors.
  double peak() const { return std::max(job->forecasts[index].peak(), forecast().peak()); }
  const Forecast& forecast() const {
    return (job->remainders.empty() ? job->forecasts : job->remainders)[index];
  }
};

std::vector<TileJob> tile_jobs_of(Jobs jobs);

// Calls `visit` with each part's index, on threads, the largest parts first.
void for_each_tile_job(std::span<const TileJob> tiles, int threads,
                       const std::function<void(size_t)>& visit);

// Calls `visit(index, threads)` for each job. Threads share a large one, and take small ones
// whole.
void for_each_job(Jobs jobs, int threads, const std::function<void(size_t, int)>& visit);

// Codes the jobs with one codec and tolerance, if together they cost at most `limit` that way.
// If not, it stops early and leaves them as they were.
bool try_codec(Jobs jobs, CodecId codec, double tolerance, uint64_t limit, int threads);
// The same with a tolerance for each.
bool try_codec(Jobs jobs, CodecId codec, const std::function<double(const TensorJob&)>& tolerance,
               uint64_t limit, int threads);

// False only where the survey shows that it is hopeless.
bool may_fit_exactly(Jobs jobs, uint64_t limit);

// As `try_codec` with the lossless codec, which it does not even start where that is hopeless.
bool try_exact(Jobs jobs, uint64_t limit, int threads);

// Codes the jobs losslessly, each in no more than its own bytes and one.
void code_exactly(Jobs jobs, int threads);

// Drops whatever the jobs hold, so that they cost nothing.
void clear(Jobs jobs);

}  // namespace shoestring
