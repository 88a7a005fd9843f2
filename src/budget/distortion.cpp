#include "budget/distortion.h"

#include <algorithm>
#include <cfloat>
#include <numeric>

#include "budget/tile_job.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

template <class Real>
double squared_error(const TileJob& tile_job, double scale) {
  const TensorJob& job = *tile_job.job;
  const DType dtype = job.update.reference.dtype;
  const DecodedTile decoded = tile_job.decode();
  UpdateReader reader(job.update);
  Block goal_scratch;
  Block got_scratch;
  double sum = 0;
  tile_job.tile().for_each_run([&](const Run& run) {
    reader.read(run);
    const Real* goal = as_real<Real>(dtype, reader.goal, run.count, goal_scratch);
    const Real* got = as_real<Real>(dtype, decoded[run], run.count, got_scratch);
    sum += std::transform_reduce(goal, goal + run.count, got, 0.0, std::plus(),
                                 [scale](double wanted, double found) {
                                   const double error = (wanted - found) * scale;
                                   return error * error;
                                 });
  });
  return sum * job.weighting.uses;
}

}  // namespace

double peak_of(Jobs jobs) {
  double peak = DBL_MIN;
  for (const TensorJob* job : jobs) peak = std::max(peak, job->survey.peak / job->weighting.scale);
  return peak;
}

double squared_error(Jobs jobs, int threads) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  const double scale = 1 / peak_of(jobs);
  std::vector<double> sums(tiles.size());
  for_each_tile_job(tiles, threads, [&](size_t i) {
    const TensorJob& job = *tiles[i].job;
    sums[i] = with_real(job.update.reference.dtype, [&]<class Real>(Real) {
      return squared_error<Real>(tiles[i], scale / job.weighting.scale);
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace shoestring
