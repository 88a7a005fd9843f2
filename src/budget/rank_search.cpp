#include "budget/rank_search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>

#include "base/parallel.h"
#include "budget/distortion.h"
#include "budget/max_ranks.h"
#include "budget/rank_model.h"
#include "budget/solve.h"
#include "budget/survey.h"
#include "budget/tile_job.h"
#include "codecs/auto/auto.h"

namespace shoestring {
namespace {

using Ranks = std::vector<size_t>;

class RankSearch {
 public:
  RankSearch(Jobs jobs, uint64_t limit, std::optional<double> error, int threads)
      : jobs_(jobs),
        limit_(static_cast<double>(limit)),
        error_(error),
        threads_(threads_for(values_in(jobs), threads)),
        prefers_speed_(jobs[0]->update.prefers_speed),
        peak_(peak_of(jobs)),
        models_(jobs.size()) {
    const Ranks most = choose_max_ranks(jobs, limit);
    for_each_job(jobs, threads, [&](size_t i, int own) {
      models_[i] = std::make_unique<RankModel>(*jobs[i], most[i], own);
    });
  }

  std::optional<Factoring> run() {
    if (std::ranges::none_of(models_, &RankModel::has_components)) return std::nullopt;
    // Forecasts start rough, and learn from real factors.
    for (int round = 0; round < (prefers_speed_ ? 1 : 2); ++round) {
      const Ranks ranks = choose_ranks();
      if (std::ranges::max(ranks) == 0) return std::nullopt;
      encode(plans(solve(&ranks), &ranks));
      survey_remainders(jobs_, threads_);
      for (const auto& model : models_) model->learn_remainder();
    }

    if (prefers_speed_) {
      const std::vector<Plan> free = plans(solve(nullptr), nullptr);
      for (size_t i = 0; i < free.size(); ++i) models_[i]->skip_useless_tiles(free[i]);
    }
    const Ranks ranks = choose_ranks();
    if (std::ranges::max(ranks) == 0) return std::nullopt;
    const std::vector<Plan> chosen = encode_under_limit(ranks);
    if (static_cast<double>(cost_of(jobs_)) > limit_) return std::nullopt;
    std::vector<TensorJob*> with_tiles;
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (std::isfinite(chosen[i].tiles.log_step)) with_tiles.push_back(jobs_[i]);
    }
    survey_remainders(with_tiles, threads_);

    Factoring factoring{{}, prefers_speed_ && !error_ && is_clear_gain(chosen)};
    for (size_t i = 0; i < chosen.size(); ++i) {
      factoring.steps.push_back(step_of(i, chosen[i]));
    }
    return factoring;
  }

 private:
  // What is spent rises with the setting: bytes with the fineness, or error with its opposite.
  Interval range() const {
    const double coarsest = -std::log2(peak_) - 12;
    constexpr double kOctaves = 100;
    return error_ ? Interval{-coarsest - 40, -coarsest} : Interval{coarsest, coarsest + kOctaves};
  }
  double spent(std::span<const Plan> plans) const { return error_ ? error(plans) : bytes(plans); }
  double left_to_improve(std::span<const Plan> plans) const {
    return error_ ? bytes(plans) : error(plans);
  }

  static double bytes(std::span<const Plan> plans) {
    double sum = 0;
    for (const Plan& plan : plans) sum += plan.bytes();
    return sum;
  }

  double error(std::span<const Plan> plans) const {
    double sum = 0;
    for (size_t i = 0; i < plans.size(); ++i) {
      sum += plans[i].error() * std::pow(models_[i]->unit() / jobs_[i]->weighting.scale / peak_, 2);
    }
    return sum;
  }

  // With no `ranks`, each tensor picks its own.
  std::vector<Plan> plans(double setting, const Ranks* ranks) const {
    const double fineness = error_ ? -setting : setting;
    std::vector<Plan> plans(models_.size());
    for (size_t i = 0; i < plans.size(); ++i) {
      plans[i] = ranks ? models_[i]->plan(fineness, (*ranks)[i]) : models_[i]->plan(fineness);
    }
    return plans;
  }

  double solve(const Ranks* ranks, double share = 1) const {
    return invert([&](double setting) { return spent(plans(setting, ranks)); },
                  share * error_.value_or(limit_), range());
  }

  // Where one component is much of the packet, no price may fill it well. So the ranks of nearby
  // prices get a try too, with steps to suit them.
  Ranks choose_ranks() const {
    const double setting = solve(nullptr);
    const auto ranks_at = [&](double offset) {
      Ranks ranks;
      for (const Plan& plan : plans(setting + offset, nullptr)) ranks.push_back(plan.rank);
      return ranks;
    };
    if (prefers_speed_) return ranks_at(0);
    Ranks best = ranks_at(0);
    Ranks last;
    double least = HUGE_VAL;
    for (const double offset : {-0.4, -0.15, -0.05, -0.01, 0.01, 0.05, 0.15, 0.4}) {
      const Ranks ranks = ranks_at(offset);
      if (ranks == std::exchange(last, ranks)) continue;
      const std::vector<Plan> found = plans(solve(&ranks), &ranks);
      if (spent(found) > 1.01 * error_.value_or(limit_) || left_to_improve(found) >= least)
        continue;
      least = left_to_improve(found);
      best = ranks;
    }
    return best;
  }

  // Codes factors of these ranks at ever better prices. If no plan fits, tiles may yet make it so.
  std::vector<Plan> encode_under_limit(const Ranks& ranks) {
    // Forecasts learn from each trial, so a setting that comes again must not be planned again.
    std::map<double, std::vector<Plan>> tried;
    std::vector<Plan> latest;
    std::optional<double> coded;  // its setting
    const double ceiling = error_.value_or(limit_);
    solve_under_limit(
        prefers_speed_ ? Ceiling{ceiling, ceiling * 0.012, 0.04}
                       : Ceiling{ceiling, ceiling * 0.005},
        range(), [&](double setting) { return spent(plans(setting, &ranks)); },
        [&](double setting) {
          if (!tried.contains(setting)) tried[setting] = plans(setting, &ranks);
          if (std::exchange(coded, setting) != setting) latest = encode(tried[setting]);
          return spent(latest);
        });
    return latest;
  }

  // Returns the plans with their factors' true size.
  std::vector<Plan> encode(std::vector<Plan> plans) {
    parallel_for(plans.size(), threads_, [&](size_t i) {
      models_[i]->encode(plans[i]);
      plans[i].factor_bits = 8 * static_cast<double>(cost_of(*jobs_[i]));
    });
    return plans;
  }

  // Whether the plans beat plain tiles that have 30% more bytes, or half a bit for each value.
  bool is_clear_gain(std::span<const Plan> chosen) const {
    const double margin = std::min(0.3, static_cast<double>(values_in(jobs_)) / 16 / limit_);
    const Ranks zeros(chosen.size());
    const double share = (1 + margin) * excess_of(plans(solve(&zeros), &zeros));
    return error(chosen) < error(plans(solve(&zeros, share), &zeros));
  }

  // How many times too high the forecasts of these plain plans are, by coding one tile in twelve.
  double excess_of(std::span<const Plan> plain) const {
    struct Sample {
      double bytes;
      TileJob tile_job;
      double step;
    };
    std::vector<Sample> samples;
    for (size_t i = 0; i < plain.size(); ++i) {
      for (const TileJob& tile_job : tile_jobs_of(jobs_.subspan(i, 1))) {
        const double step = step_of(i, plain[i]);
        samples.push_back(
            {tile_job.job->survey.forecasts[tile_job.index].bytes(step), tile_job, step});
      }
    }
    std::ranges::stable_sort(samples, std::greater(), &Sample::bytes);
    double forecast = 1;
    double found = 1;
    for (size_t i = 0; i < samples.size() && samples[i].bytes > 0; i += 12) {
      const auto& [bytes, tile_job, step] = samples[i];
      forecast += bytes;
      found += static_cast<double>(
          auto_codec().encode(tile_job.job->update, tile_job.tile(), step).size());
    }
    return std::max(forecast / found, 1.0);
  }

  double step_of(size_t i, const Plan& plan) const {
    return models_[i]->unit() * std::exp2(plan.tiles.log_step);
  }

  Jobs jobs_;
  double limit_;
  std::optional<double> error_;
  int threads_;
  bool prefers_speed_;
  double peak_;
  std::vector<std::unique_ptr<RankModel>> models_;
};

}  // namespace

std::optional<Factoring> add_factors(Jobs jobs, uint64_t limit, std::optional<double> error,
                                     int threads) {
  constexpr uint64_t kSmallestFactors = 24;
  if (limit < kSmallestFactors) return std::nullopt;
  std::optional<Factoring> factoring = RankSearch(jobs, limit, error, threads).run();
  if (!factoring) clear(jobs);
  return factoring;
}

}  // namespace shoestring
