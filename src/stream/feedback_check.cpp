#include "stream/feedback_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <valarray>

#include "base/hash.h"
#include "codecs/arithmetic.h"
#include "shoestring/error.h"
#include "stream/residual.h"

namespace shoestring {
namespace {

using Sample = FeedbackCheck::Sample;
using Vector = std::valarray<double>;

constexpr uint64_t kSamples = 4096;
constexpr uint64_t kFewestSamples = 256;  // With fewer, chance could pass for evidence.
constexpr double kTrendRate = 0.15;
// Until the trend has settled, a steady drift can look like following.
constexpr int kMisusesToRefuse = 12;

enum class Evidence : uint8_t { kOfMisuse, kOfRightUse, kNone };

bool is_sampled(const TensorJob& job) {
  // Only a budget gives forecasts.
  const bool may_be_lossy = job.recipe.is_named() || !job.survey.forecasts.empty();
  return may_be_lossy && has_residual(job.entry) && job.update.finite &&
         job.update.reference.base.present();
}

template <class Real>
void take_samples(const TensorJob& job, size_t count, std::vector<Sample>& samples) {
  const Update& update = job.update;
  std::array<size_t, kBlock> positions;
  std::array<Block, 5> scratch;
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t taken = std::min(kBlock, count - first);
    for (size_t i = 0; i < taken; ++i)
      positions[i] = scattered_index(first + i, count, job.tiling.values());
    const auto gather = [&](const Values& values, Block& room) {
      return values.gather(positions.data(), taken, room);
    };
    const DType dtype = update.reference.dtype;
    const Real* values = as_real<Real>(dtype, gather(update.values, scratch[0]), taken, scratch[1]);
    const Real* base =
        as_real<Real>(dtype, gather(update.reference.base, scratch[2]), taken, scratch[3]);
    const auto* residual = static_cast<const Real*>(gather(update.residual, scratch[4]));
    for (size_t i = 0; i < taken; ++i) samples.push_back({values[i], base[i], residual[i]});
  }
}

Vector column(std::span<const Sample> samples, double Sample::* field) {
  Vector values(samples.size());
  std::ranges::transform(samples, std::begin(values), field);
  return values;
}

double energy(const Vector& values) { return (values * values).sum(); }

// Takes out of `values` what a multiple of `known` explains.
void remove(const Vector& known, Vector& values) {
  if (energy(known) > 0) values -= known * ((known * values).sum() / energy(known));
}

// From one packet to the next.
struct Change {
  Change(std::span<const Sample> before, std::span<const Sample> now)
      : old_gap(column(before, &Sample::value) - column(before, &Sample::base)),
        gap(column(now, &Sample::value) - column(now, &Sample::base)),
        old_move(column(before, &Sample::move)),
        move(column(now, &Sample::move)),
        delivered(column(now, &Sample::base) - column(before, &Sample::base)),
        trend(column(before, &Sample::trend)),
        missed(old_gap - delivered),
        kept(column(now, &Sample::residual) - column(before, &Sample::residual)) {}

  Vector old_gap, gap;    // between the model and the base
  Vector old_move, move;  // of the model
  Vector delivered;       // to the base
  Vector trend;           // of the deliveries before
  Vector missed;          // of the old gap
  Vector kept;            // in the residual
};

// The base takes just what this sender sends, the model stays put while the base swings, and the
// last packet has left the base further off than it found it.
Evidence counts_twice(const Change& change) {
  const double move = energy(change.move);
  const bool is_sole_sender = energy(change.missed - change.kept) < energy(change.delivered) / 100;
  if (!is_sole_sender || 2 * move >= energy(change.gap)) return Evidence::kOfRightUse;
  const bool overshoots = energy(change.missed) > energy(change.old_gap);
  return overshoots && 4 * move < energy(change.delivered) ? Evidence::kOfMisuse : Evidence::kNone;
}

// What a packet delivers closes the next gap by as much, unless the model follows the base. So the
// gap is regressed on it, beside what a model's own drift or noise would explain. The slope is -1
// for a model of its own, and 0 for one that follows.
Evidence loses_what_is_missed(Change change) {
  const double delivered = energy(change.delivered);
  if (delivered == 0 || energy(change.missed) < energy(change.old_gap) / 20) return Evidence::kNone;
  if (energy(change.gap - change.old_gap) < delivered / 1000) return Evidence::kOfMisuse;

  const std::array known = {&change.old_gap, &change.old_move, &change.trend};
  for (size_t i = 0; i < known.size(); ++i) {
    for (Vector* later : std::span(known).subspan(i + 1)) remove(*known[i], *later);
    remove(*known[i], change.gap);
    remove(*known[i], change.delivered);
  }
  const double own = energy(change.delivered);
  if (own < delivered / 1000) return Evidence::kNone;
  const double slope = (change.delivered * change.gap).sum() / own;
  remove(change.delivered, change.gap);
  const double doubt = 2 * std::sqrt(energy(change.delivered * change.gap)) / own;
  if (std::abs(slope) + doubt < 0.5) return Evidence::kOfMisuse;
  return slope < -0.5 ? Evidence::kOfRightUse : Evidence::kNone;
}

}  // namespace

FeedbackCheck FeedbackCheck::after(std::span<const TensorJob> jobs,
                                   FeedbackSetting feedback) const {
  uint64_t values = 0;
  for (const TensorJob& job : jobs) values += is_sampled(job) ? job.tiling.values() : 0;
  FeedbackCheck next;
  if (feedback == FeedbackSetting::kOff || values < kFewestSamples) return next;

  Hasher layout;
  for (const TensorJob& job : jobs) {
    const uint64_t own = job.tiling.values();
    if (!is_sampled(job)) continue;
    layout.add(job.entry.tensor.name.data(), job.entry.tensor.name.size());
    with_real(job.update.reference.dtype, [&]<class Real>(Real) {
      take_samples<Real>(job, std::min(own, divide_up(own, divide_up(values, kSamples))),
                         next.samples_);
    });
  }
  next.layout_ = layout.digest();
  if (next.layout_ != layout_ || next.samples_.size() != samples_.size()) return next;
  for (size_t i = 0; i < samples_.size(); ++i) {
    Sample& now = next.samples_[i];
    now.move = now.value - samples_[i].value;
    now.trend = std::lerp(samples_[i].trend, now.base - samples_[i].base, kTrendRate);
  }

  const Change change(samples_, next.samples_);
  const Evidence evidence =
      feedback == FeedbackSetting::kOn ? counts_twice(change) : loses_what_is_missed(change);
  if (evidence == Evidence::kOfRightUse) return next;
  next.misuses_ = misuses_ + (evidence == Evidence::kOfMisuse ? 1 : 0);
  if (next.misuses_ < kMisusesToRefuse) return next;
  throw Error(feedback == FeedbackSetting::kOn
                  ? "error feedback is driving the receiver away from the model: the model is not "
                    "computed from the base, so their difference already holds what earlier "
                    "packets missed; use pack, or a Publisher without error_feedback"
                  : "each model follows this Publisher's replica, so what a patch misses is lost "
                    "for good; make it with error_feedback=True, or with error_feedback=False if "
                    "that is meant");
}

}  // namespace shoestring
