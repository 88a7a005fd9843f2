#include "exchange/small.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <map>

#include "codecs/arithmetic.h"
#include "exchange/cap.h"

namespace shoestring {
namespace {

struct Offer {
  double precision;
  double part_of_cap;
};

uint64_t size_of(const Draft* draft) { return draft->tiling.values(); }

// Vectors, and matrices beside one that is 64 times their size. The smallest come first.
std::vector<Draft*> find_small(Drafts drafts) {
  uint64_t most = 0;
  for (const Draft* draft : drafts) most = std::max(most, size_of(draft));
  std::vector<Draft*> small;
  std::ranges::copy_if(drafts, std::back_inserter(small), [&](const Draft* draft) {
    return draft->peak > 0 && (draft->is_vector() || size_of(draft) <= most / 64);
  });
  std::ranges::stable_sort(small, {}, [](const Draft* draft) { return size_of(draft); });
  return small;
}

// The median among a sample of the values that have changed, as a share of each value.
template <class Real>
double usual_change(const Draft& draft) {
  const size_t count = std::min(draft.tiling.values(), kBlock);
  std::array<size_t, kBlock> positions{};
  for (size_t i = 0; i < count; ++i) positions[i] = scattered_index(i, count, size_of(&draft));
  UpdateReader reader(draft.update);
  reader.gather(positions.data(), count);
  std::array<Block, 2> scratch;
  const Real* goal = as_real<Real>(draft.update.reference.dtype, reader.goal, count, scratch[0]);
  const Real* base = as_real<Real>(draft.update.reference.dtype, reader.base, count, scratch[1]);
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

std::vector<Draft*> choose_scales(Drafts drafts, uint64_t limit) {
  std::vector<Draft*> scales = find_small(drafts);
  std::erase_if(scales, [](const Draft* draft) {
    return !draft->entry.nonnegative || draft->entry.slot || draft->entry.role == Role::kGradient;
  });
  uint64_t bytes = 0;
  std::erase_if(
      scales, [&](const Draft* draft) { return (bytes += 2 + (2 * size_of(draft))) > limit / 3; });
  return scales;
}

bool try_relative(Drafts drafts, uint64_t limit, int threads) {
  constexpr std::array<Offer, 6> kOffers = {{{0x1p-16, 1.0 / 32},
                                             {0x1p-12, 1.0 / 16},
                                             {0x1p-9, 1.0 / 12},
                                             {0x1p-7, 1.0 / 8},
                                             {0x1p-5, 1.0 / 4},
                                             {0x1p-4, 1.0 / 3}}};
  if (try_exact(drafts, limit / 32, threads)) return true;
  // Statistics have no residual, so a change that is rounded away in every packet never arrives.
  std::map<const Draft*, double> changes;
  for (const Draft* draft : drafts) {
    changes[draft] = with_real(draft->update.reference.dtype,
                               [&]<class Real>(Real) { return usual_change<Real>(*draft); });
  }
  return std::ranges::any_of(kOffers, [&](const Offer& offer) {
    const auto tolerance = [&](const Draft& draft) {
      return std::min(offer.precision, changes.at(&draft) / 2);
    };
    return try_codec(drafts, CodecId::kRelative, tolerance, fraction_of(limit, offer.part_of_cap),
                     threads);
  });
}

void refine_relative(Drafts scales, uint64_t limit, int threads) {
  constexpr int kCoarsestBits = 4;
  if (try_exact(scales, limit, threads)) return;
  for (int bits = DBL_MANT_DIG; bits > kCoarsestBits; --bits) {
    if (try_codec(scales, CodecId::kRelative, std::ldexp(1.0, -bits), limit, threads)) return;
  }
}

void limit_steps(Drafts drafts, uint64_t limit) {
  // Steps as a share of the root mean square, which leave about 30%, 2% and 0.03% of error.
  constexpr std::array<Offer, 3> kOffers = {
      {{1, 1.0 / 24}, {0x1p-4, 1.0 / 128}, {0x1p-10, 1.0 / 512}}};
  constexpr double kAFewBytes = 24;
  const std::vector<Draft*> small = find_small(drafts);
  for (Draft* draft : small) draft->coarsest_step = HUGE_VAL;
  double least = std::min(kAFewBytes, static_cast<double>(limit) / 2);
  for (const auto& [precision, part_of_cap] : kOffers) {
    double room = std::max(static_cast<double>(limit) * part_of_cap, std::exchange(least, 0));
    for (Draft* draft : small) {
      const double step = std::max(precision * draft->root_mean_square(), DBL_MIN);
      for (const Forecast& forecast : draft->forecasts) room -= forecast.bytes(step);
      if (room < 0) break;
      draft->coarsest_step = step;
    }
  }
}

}  // namespace shoestring
