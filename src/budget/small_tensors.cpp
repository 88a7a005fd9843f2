#include "budget/small_tensors.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <map>

#include "budget/fixed_codec.h"
#include "budget/limit.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

struct Tier {
  double precision;
  double part_of_cap;
};

uint64_t size_of(const TensorJob* job) { return job->tiling.values(); }

// Vectors, and matrices beside one that is 64 times their size. The smallest come first.
std::vector<TensorJob*> find_small(Jobs jobs) {
  uint64_t most = 0;
  for (const TensorJob* job : jobs) most = std::max(most, size_of(job));
  std::vector<TensorJob*> small;
  std::ranges::copy_if(jobs, std::back_inserter(small), [&](const TensorJob* job) {
    return job->survey.peak > 0 && (job->is_vector() || size_of(job) <= most / 64);
  });
  std::ranges::stable_sort(small, {}, [](const TensorJob* job) { return size_of(job); });
  return small;
}

// The median among a sample of the values that have changed, as a share of each value.
template <class Real>
double usual_change(const TensorJob& job) {
  const size_t count = std::min(job.tiling.values(), kBlock);
  std::array<size_t, kBlock> positions{};
  for (size_t i = 0; i < count; ++i) positions[i] = scattered_index(i, count, size_of(&job));
  UpdateReader reader(job.update);
  reader.gather(positions.data(), count);
  std::array<Block, 2> scratch;
  const Real* goal = as_real<Real>(job.update.reference.dtype, reader.goal, count, scratch[0]);
  const Real* base = as_real<Real>(job.update.reference.dtype, reader.base, count, scratch[1]);
  std::vector<double> changes;
  for (size_t i = 0; i < count; ++i) {
    const double larger = std::max(std::abs(goal[i]), std::abs(base[i]));
    if (goal[i] != base[i]) changes.push_back(std::abs((goal[i] / larger) - (base[i] / larger)));
  }
  if (changes.empty()) return 1;
  const auto middle = changes.begin() + (std::ssize(changes) / 2);
  std::ranges::nth_element(changes, middle);
  return std::max(*middle, DBL_EPSILON);
}

}  // namespace

std::vector<TensorJob*> choose_scales(Jobs jobs, uint64_t limit) {
  std::vector<TensorJob*> scales = find_small(jobs);
  std::erase_if(scales, [](const TensorJob* job) {
    return !job->entry.nonnegative || job->entry.slot || job->entry.role == Role::kGradient;
  });
  uint64_t bytes = 0;
  std::erase_if(
      scales, [&](const TensorJob* job) { return (bytes += 2 + (2 * size_of(job))) > limit / 3; });
  return scales;
}

bool try_relative(Jobs jobs, uint64_t limit, int threads) {
  constexpr std::array<Tier, 6> kTiers = {{{0x1p-16, 1.0 / 32},
                                           {0x1p-12, 1.0 / 16},
                                           {0x1p-9, 1.0 / 12},
                                           {0x1p-7, 1.0 / 8},
                                           {0x1p-5, 1.0 / 4},
                                           {0x1p-4, 1.0 / 3}}};
  if (try_exact(jobs, limit / 32, threads)) return true;
  // Statistics have no residual, so a change that is rounded away in every packet never arrives.
  std::map<const TensorJob*, double> changes;
  for (const TensorJob* job : jobs) {
    changes[job] = with_real(job->update.reference.dtype,
                             [&]<class Real>(Real) { return usual_change<Real>(*job); });
  }
  return std::ranges::any_of(kTiers, [&](const Tier& tier) {
    const auto tolerance = [&](const TensorJob& job) {
      return std::min(tier.precision, changes.at(&job) / 2);
    };
    return try_codec(jobs, CodecId::kRelative, tolerance, fraction_of(limit, tier.part_of_cap),
                     threads);
  });
}

void refine_relative(Jobs scales, uint64_t limit, int threads) {
  constexpr int kCoarsestBits = 4;
  if (try_exact(scales, limit, threads)) return;
  for (int bits = DBL_MANT_DIG; bits > kCoarsestBits; --bits) {
    if (try_codec(scales, CodecId::kRelative, std::ldexp(1.0, -bits), limit, threads)) return;
  }
}

void limit_steps(Jobs jobs, uint64_t limit) {
  // Steps as a share of the root mean square, which leave about 30%, 2% and 0.03% of error.
  constexpr std::array<Tier, 3> kTiers = {
      {{1, 1.0 / 24}, {0x1p-4, 1.0 / 128}, {0x1p-10, 1.0 / 512}}};
  constexpr double kAFewBytes = 24;
  const std::vector<TensorJob*> small = find_small(jobs);
  for (TensorJob* job : small) job->weighting.coarsest_step = HUGE_VAL;
  double least = std::min(kAFewBytes, static_cast<double>(limit) / 2);
  for (const auto& [precision, part_of_cap] : kTiers) {
    double room = std::max(static_cast<double>(limit) * part_of_cap, std::exchange(least, 0));
    for (TensorJob* job : small) {
      const double step = std::max(precision * job->root_mean_square(), DBL_MIN);
      for (const Forecast& forecast : job->survey.forecasts) room -= forecast.bytes(step);
      if (room < 0) break;
      job->weighting.coarsest_step = step;
    }
  }
}

}  // namespace shoestring
