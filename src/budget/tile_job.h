// One tile of a TensorJob, which is the unit of work, and running many of them on threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "budget/job.h"
#include "codecs/auto/auto.h"
#include "codecs/decode.h"

namespace shoestring {

struct TileJob {
  TensorJob* job;
  size_t index;

  Tile tile() const { return job->tiling[index]; }
  Bytes& bytes() const { return job->tiles[index]; }

  // Of what is left for the tile to code.
  const Forecast& forecast() const {
    const std::vector<Forecast>& remainders = job->low_rank.remainders;
    return (remainders.empty() ? job->survey.forecasts : remainders)[index];
  }
  // What is left is seldom larger than this, and never if there are no factors.
  double peak() const { return std::max(job->survey.forecasts[index].peak(), forecast().peak()); }

  // Sets its bytes to the auto codec's, counted from the job's product if it has one.
  void encode(double step, AutoOptions options = {}) const;
  // What a receiver gets from its bytes.
  DecodedTile decode() const;
};

std::vector<TileJob> tile_jobs_of(Jobs jobs);

// Calls `visit` with each one's index, on threads, the largest first.
void for_each_tile_job(std::span<const TileJob> tiles, int threads,
                       const std::function<void(size_t)>& visit);

}  // namespace shoestring
