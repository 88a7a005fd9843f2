// What one tensor could gain from factors, at any price of a bit.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "budget/job.h"
#include "budget/tradeoff.h"
#include "codecs/lowrank/subspace.h"

namespace shoestring {

// A way to code a tensor, and its forecast.
struct Plan {
  size_t rank = 0;
  double factor_step = 0;  // in the model's unit
  double factor_bits = 0;
  double energy_left = 0;  // by the factors
  Outcome tiles{};

  double bytes() const { return (factor_bits + tiles.bits) / 8; }
  double error() const { return energy_left * tiles.error; }
};

class RankModel {
 public:
  // Looks for up to `max_rank` components.
  RankModel(TensorJob& job, size_t max_rank, int threads);

  // What differences are counted in.
  double unit() const { return unit_; }
  bool has_components() const { return subspace_ != nullptr; }

  // The least error plus price times bits, at a price of 4^-fineness in squared error,
  // counted in the job's scale.
  Plan plan(double fineness);
  Plan plan(double fineness, size_t rank);

  // Gives the job these factors, and corrects later plans by how they came out.
  void encode(const Plan& plan);
  // Corrects later plans by a survey of what those factors leave.
  void learn_remainder();
  // Tiles take a pass over the product. If they do next to nothing in this plan, later plans with
  // factors have none. Ruling on each plan instead would put a jump in the size at some price.
  void skip_useless_tiles(const Plan& plan);

 private:
  bool is_measurable(double energy_left) const { return energy_left > subspace_->energy * 0x1p-16; }
  double price_at(double fineness) const;
  Plan plan_plain(double price);
  Plan plan_factored(double price, std::optional<size_t> rank);
  Plan balance_with_tiles(double price, std::optional<size_t> rank, double share_left);
  Plan forecast_factors(size_t rank, double step);
  size_t worthwhile_rank(double step);

  TensorJob* job_;
  double unit_;
  std::unique_ptr<const Subspace> subspace_;  // none if it has no structure
  TileTradeoff whole_;
  std::optional<TileTradeoff> remainder_;
  std::unique_ptr<ComponentTradeoff> component_;
  std::vector<double> log_strengths_;
  Plan encoded_;
  double bits_correction_ = 1;
  double noise_correction_ = 1;
  bool skips_tiles_ = false;
  double drift_ = 0;  // how far rounding has put the energy beyond the components off
};

}  // namespace shoestring
