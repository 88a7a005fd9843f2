#include "budget/rank_model.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "codecs/lowrank/factors.h"

namespace shoestring {
namespace {

// What a bit is worth in a factor, in squared steps.
constexpr double kBitInSteps = 0.135;
// What factors cost besides their levels.
constexpr double kFixedBits = 120;
constexpr double kBitsPerComponent = 10;

std::unique_ptr<const Subspace> subspace_of(const TensorJob& job, size_t max_rank, int threads) {
  constexpr int kMaxExponent = kMaxProductExponent - 100;
  if (max_rank == 0 || job.survey.peak == 0 ||
      std::abs(std::ilogb(job.survey.peak)) > kMaxExponent) {
    return nullptr;
  }
  return find_subspace(job.update, job.tiling, job.survey.peak, max_rank, threads);
}

Plan cheaper(const Plan& one, const Plan& other, double price) {
  return std::ranges::min(
      one, other, {}, [&](const Plan& plan) { return plan.error() + (price * 8 * plan.bytes()); });
}

}  // namespace

RankModel::RankModel(TensorJob& job, size_t max_rank, int threads)
    : job_(&job),
      unit_(std::ldexp(1.0, std::ilogb(std::max(job.survey.peak, DBL_MIN)))),
      subspace_(subspace_of(job, max_rank, threads)),
      whole_(job.survey.forecasts, unit_, subspace_ ? subspace_->energy : 0,
             job.weighting.coarsest_step) {
  if (!subspace_) return;
  component_ = std::make_unique<ComponentTradeoff>(*subspace_);
  for (const double strength : subspace_->strengths) log_strengths_.push_back(std::log2(strength));
}

double RankModel::price_at(double fineness) const {
  return std::exp2(-2 *
                   std::clamp(fineness + std::log2(unit_ / job_->weighting.scale), -40.0, 60.0));
}

Plan RankModel::plan(double fineness) {
  const double price = price_at(fineness);
  if (!subspace_) return plan_plain(price);
  return cheaper(plan_plain(price), plan_factored(price, std::nullopt), price);
}

Plan RankModel::plan(double fineness, size_t rank) {
  return rank == 0 ? plan_plain(price_at(fineness)) : plan_factored(price_at(fineness), rank);
}

Plan RankModel::plan_plain(double price) {
  return {.energy_left = whole_.energy(), .tiles = whole_.at_price(price, whole_.energy())};
}

// Many fine components may leave tiles nothing to do, or a few coarse ones may leave them most.
Plan RankModel::plan_factored(double price, std::optional<size_t> rank) {
  Plan plan = balance_with_tiles(price, rank, 1);
  if (const double share_left = plan_plain(price).tiles.error; share_left < 0.5) {
    plan = cheaper(plan, balance_with_tiles(price, rank, share_left), price);
  }
  return plan;
}

void RankModel::skip_useless_tiles(const Plan& plan) {
  skips_tiles_ =
      plan.rank != 0 && plan.tiles.error > 0.96 && std::isinf(job_->weighting.coarsest_step);
}

// Tiles remove part of the error that factors leave, and only the share that stays is worth the
// factors' bits. So the more tiles do, the coarser the factors should be, and the other way round.
Plan RankModel::balance_with_tiles(double price, std::optional<size_t> rank, double share_left) {
  TileTradeoff& tiles = remainder_ ? *remainder_ : whole_;
  Plan plan;
  for (int round = 0; round < 5; ++round) {
    const double step = std::sqrt(price / (kBitInSteps * share_left));
    plan = forecast_factors(rank ? *rank : worthwhile_rank(step), step);
    plan.tiles = {0, 1, HUGE_VAL};
    if (!skips_tiles_) plan.tiles = tiles.at_price(price, plan.energy_left);
    if (std::abs(plan.tiles.error - share_left) < share_left / 100) break;
    share_left = plan.tiles.error;
  }
  return plan;
}

size_t RankModel::worthwhile_rank(double step) {
  const auto pays = [&, log_step = std::log2(step)](double log_strength) {
    const Outcome outcome = component_->at(log_strength - log_step);
    const double gain = std::exp2(2 * (log_strength - log_step)) * (1 - outcome.error);
    return gain > kBitInSteps * ((bits_correction_ * outcome.bits) + kBitsPerComponent);
  };
  const auto end = std::partition_point(log_strengths_.begin() + 1, log_strengths_.end(), pays);
  return static_cast<size_t>(end - log_strengths_.begin());
}

Plan RankModel::forecast_factors(size_t rank, double step) {
  const double log_step = std::log2(step);
  double bits = 0;
  double beyond = subspace_->energy;
  double noise = 0;
  for (size_t k = 0; k < rank; ++k) {
    const Outcome outcome = component_->at(log_strengths_[k] - log_step);
    const double energy = subspace_->strengths[k] * subspace_->strengths[k];
    bits += outcome.bits;
    beyond -= energy;
    noise += energy * outcome.error;
  }
  return {rank, step,
          kFixedBits + (kBitsPerComponent * static_cast<double>(rank)) + (bits_correction_ * bits),
          std::max(beyond + drift_, subspace_->energy * 0x1p-30) + (noise_correction_ * noise)};
}

void RankModel::encode(const Plan& plan) {
  if (plan.rank == encoded_.rank && plan.factor_step == encoded_.factor_step) return;
  encoded_ = plan;
  clear({&job_, 1});
  if (plan.rank == 0) return;
  CodedFactors coded =
      encode_factors(*subspace_, plan.rank, plan.factor_step, job_->update.prefers_speed);
  job_->entry.codec = CodecId::kLowRank;
  job_->context = std::move(coded.bytes);
  job_->low_rank.product = std::move(coded.product);
  encoded_.energy_left = coded.energy_left;

  // A forecast is linear in each correction.
  bits_correction_ = noise_correction_ = 0;
  const Plan none = forecast_factors(plan.rank, plan.factor_step);
  bits_correction_ = noise_correction_ = 1;
  const Plan once = forecast_factors(plan.rank, plan.factor_step);
  const auto correction = [](double found, double at_zero, double at_one) {
    return at_one > at_zero ? std::clamp((found - at_zero) / (at_one - at_zero), 0.125, 8.0) : 1;
  };
  bits_correction_ =
      correction(8 * static_cast<double>(cost_of(*job_)), none.factor_bits, once.factor_bits);
  if (is_measurable(coded.energy_left)) {
    noise_correction_ = correction(coded.energy_left, none.energy_left, once.energy_left);
  }
}

void RankModel::learn_remainder() {
  if (encoded_.rank == 0) return;
  if (is_measurable(encoded_.energy_left)) {
    remainder_.emplace(job_->low_rank.remainders, unit_, encoded_.energy_left,
                       job_->weighting.coarsest_step);
    return;
  }
  const double sampled =
      remainder_.emplace(job_->low_rank.remainders, unit_, 0, job_->weighting.coarsest_step)
          .energy();
  double beyond = subspace_->energy;
  for (const double strength : std::span(subspace_->strengths).first(encoded_.rank))
    beyond -= strength * strength;
  drift_ = sampled - beyond;
}

}  // namespace shoestring
