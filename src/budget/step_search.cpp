// The setting that is searched is the fineness, -log2(step), with which the size rises.
#include "budget/step_search.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "budget/solve.h"
#include "budget/tile_job.h"
#include "codecs/auto/auto.h"

namespace shoestring {
namespace {

// Spreads consecutive numbers evenly over [0, 1).
double scatter(size_t index) {
  return std::fmod(static_cast<double>(index) * std::numbers::phi, 1);
}

// A tile's forecast, scaled to agree with its latest real encoding.
struct Estimate {
  double log_scale;  // log2 of the tile's step at fineness 0
  double coarsest_step;
  double correction = 1;

  double step(double fineness) const {
    const double log_step =
        std::clamp<double>(log_scale - fineness, -kMaxStepExponent, kMaxStepExponent);
    return std::min(std::exp2(log_step), coarsest_step);
  }
};

class StepSearch {
 public:
  StepSearch(Jobs jobs, std::span<const double> scales, uint64_t limit, int threads)
      : jobs_(jobs),
        limit_(static_cast<double>(limit)),
        threads_(threads),
        cost_(static_cast<double>(cost_of(jobs))),
        room_(limit_ - cost_) {
    struct Shuffled {
      double key;
      TileJob tile_job;
      double log_scale;
    };
    std::vector<Shuffled> shuffled;
    for (size_t i = 0; i < jobs.size(); ++i) {
      for (const TileJob& tile_job : tile_jobs_of(jobs.subspan(i, 1))) {
        // Steps differ by up to 0.5%, so that tiles of equal values do not all switch on at once.
        const double key = scatter(shuffled.size());
        shuffled.push_back(
            {key, tile_job, std::log2(std::clamp(scales[i], DBL_MIN, DBL_MAX)) + (key / 128)});
      }
    }
    // Any prefix of the tiles is now a fair sample of them.
    std::ranges::sort(shuffled, {}, &Shuffled::key);
    for (const auto& [key, tile_job, log_scale] : shuffled) {
      tiles_.push_back(tile_job);
      estimates_.push_back({log_scale, tile_job.job->weighting.coarsest_step});
      if (tile_job.peak() == 0) continue;
      range_.low = std::min(range_.low, log_scale - std::log2(tile_job.peak()) - 2);
      range_.high = std::max(range_.high, log_scale + kMaxStepExponent);
    }
  }

  void run() {
    if (range_.low > range_.high) return;  // Only the signs of zeros differ.
    // A pass over all values is too much to pay for what little the factors may have left.
    if (room_ <= (jobs_[0]->update.prefers_speed ? limit_ / 40 : 0)) {
      code_coarsest();
      return;
    }
    const bool is_large = jobs_[0]->update.prefers_speed && values_in(jobs_) >= kLargeValues / 2;
    if (is_large && tiles_.size() >= 4 && run_in_one_pass()) return;

    double best = range_.low;
    const auto search = [&] {
      const size_t all = tiles_.size();
      return solve_under_limit(
          ceiling(), range_, [&](double fineness) { return predict(all, fineness); },
          [&](double fineness) { return encode(0, all, best = fineness); });
    };
    bool fits = search();
    // The size jumps where a tile turns to the dense form, above all if its signs follow a pattern.
    if (fits && falls_short()) {
      avoids_dense_form_ = true;
      fits = search();
    }
    if (!fits) {
      code_coarsest();
      return;
    }
    if (falls_short()) top_up(best);
  }

 private:
  Ceiling ceiling() const { return {limit_, std::max(limit_ / 256, 4.0)}; }

  // Codes only the jobs that have a coarsest step. If even those do not fit, their steps grow.
  void code_coarsest() {
    constexpr int kTries = 8;
    for (int tries = 0; tries < kTries; ++tries) {
      if (encode(0, tiles_.size(), range_.low) <= limit_) return;
      for (Estimate& estimate : estimates_) estimate.coarsest_step *= std::numbers::sqrt2;
    }
    for (const TileJob& tile_job : tiles_) release(tile_job.bytes());
  }

  bool falls_short() const { return limit_ - cost_ > limit_ / 40 && limit_ >= 500; }

  // Values of just a few magnitudes can make the size jump past the limit. What is left then buys
  // exact values, as many as fit, from the start of each tile.
  void top_up(double fineness) {
    const double floor = cost_;
    double most = 0;
    for (const TensorJob* job : jobs_) most += static_cast<double>(job->entry.tensor.nbytes());
    const auto measure = [&](double share) {
      verbatim_share_ = share;
      return encode(0, tiles_.size(), fineness);
    };
    const auto predict = [&](double share) {
      return floor + (share * (verbatim_share_ > 0 ? (cost_ - floor) / verbatim_share_ : most));
    };
    if (!solve_under_limit(ceiling(), {0, 1}, predict, measure)) measure(0);
  }

  // Calibrates on a few tiles, and codes the others in two waves, the second making up for the
  // first. The first few are then coded again to meet the limit. So steps end up a few percent
  // apart, which adds only a second-order error.
  bool run_in_one_pass() {
    constexpr double kMaxDetour = 0.3;  // in octaves of the step
    constexpr double kLeverage = 6;     // the bytes coded again, for each byte of a miss
    const size_t all = tiles_.size();
    const Ceiling loose{limit_, 2 * ceiling().slack};
    const double aim = limit_ - (loose.slack / 2);
    const auto solve = [&](size_t count, Interval interval) {
      return invert([&](double fineness) { return predict(count, fineness); }, aim, interval);
    };

    // Parts are coded from the back, so that the ones still open are always a prefix.
    const double guess = solve(all, range_);
    const size_t pilot = prefix_with(room_ / 16, guess);
    encode(0, pilot, guess);
    generalise(0, pilot, pilot, all, guess);
    const double fineness = solve(all, {guess - 1, range_.high});
    const Interval near{fineness - kMaxDetour, fineness + kMaxDetour};

    const size_t open = std::max(pilot, prefix_with(room_ / 2, fineness));
    encode(open, all, fineness);
    generalise(open, all, pilot, open, fineness);
    const double second = solve(open, near);
    encode(pilot, open, second);

    const double miss = std::abs(predict(pilot, second) - aim);
    const auto fits_by_recoding = [&](size_t count) {
      const bool fits = solve_under_limit(
          loose, near, [&](double setting) { return predict(count, setting); },
          [&](double setting) { return encode(0, count, setting); });
      return fits && limit_ - cost_ <= 2 * loose.slack;
    };
    const size_t few = std::max(pilot, prefix_with(kLeverage * miss, fineness));
    return fits_by_recoding(few) || (few < open && fits_by_recoding(open));
  }

  // The grain on both sides of the correction keeps a forecast of next to nothing from ruling it.
  double forecast(size_t i, double fineness) const {
    const Forecast& forecast = tiles_[i].forecast();
    return forecast.bytes(estimates_[i].step(fineness)) + forecast.grain();
  }

  double corrected(size_t i, double fineness) const {
    const double bytes = forecast(i, fineness) * estimates_[i].correction;
    return std::max(bytes - tiles_[i].forecast().grain(), 0.0);
  }

  // Gives tiles that are yet to be coded the mean correction of those that have been.
  void generalise(size_t coded, size_t coded_end, size_t open, size_t open_end, double fineness) {
    double expected = 0;
    double found = 0;
    for (size_t i = coded; i < coded_end; ++i) {
      const double bytes = forecast(i, fineness);
      expected += bytes;
      found += bytes * estimates_[i].correction;
    }
    if (expected == 0) return;
    for (size_t i = open; i < open_end; ++i) estimates_[i].correction = found / expected;
  }

  // How many tiles from the start it takes to have this many bytes. At least two, for threads.
  size_t prefix_with(double bytes, double fineness) const {
    size_t count = 0;
    for (; count < tiles_.size() && (bytes > 0 || count < 2); ++count) {
      bytes -= corrected(count, fineness);
    }
    return count;
  }

  // The total cost if the first `count` tiles were coded again.
  double predict(size_t count, double fineness) const {
    double cost = cost_;
    for (size_t i = 0; i < count; ++i) {
      cost += corrected(i, fineness) - static_cast<double>(tiles_[i].bytes().size());
    }
    return cost;
  }

  // Codes tiles `first` to `last` and returns the total cost.
  double encode(size_t first, size_t last, double fineness) {
    for_each_tile_job(std::span(tiles_).subspan(first, last - first), threads_, [&](size_t offset) {
      const size_t i = first + offset;
      const TileJob& tile_job = tiles_[i];
      const double step = estimates_[i].step(fineness);
      release(tile_job.bytes());
      const Tile tile = tile_job.tile();
      const auto verbatim =
          static_cast<size_t>((verbatim_share_ * static_cast<double>(tile.count)) + scatter(i));
      if (tile_job.peak() > step / 2 || verbatim != 0) {
        tile_job.encode(step, {verbatim, avoids_dense_form_});
      }
      estimates_[i].correction =
          (static_cast<double>(tile_job.bytes().size()) + tile_job.forecast().grain()) /
          forecast(i, fineness);
    });
    cost_ = static_cast<double>(cost_of(jobs_));
    return cost_;
  }

  Jobs jobs_;
  double limit_;
  int threads_;
  double cost_;
  double room_;  // what the factors leave of the limit
  std::vector<TileJob> tiles_;
  std::vector<Estimate> estimates_;
  Interval range_{DBL_MAX, -DBL_MAX};  // from where all free levels are zero to the finest step
  double verbatim_share_ = 0;
  bool avoids_dense_form_ = false;
};

}  // namespace

void fill_with_auto(Jobs jobs, Steps steps, uint64_t limit, int threads) {
  clear(jobs);
  std::vector<double> scales;
  for (const TensorJob* job : jobs) {
    scales.push_back(steps == Steps::kShared ? job->weighting.scale : job->root_mean_square());
  }
  fill_tiles(jobs, scales, limit, threads);
}

void fill_tiles(Jobs jobs, std::span<const double> scales, uint64_t limit, int threads) {
  StepSearch(jobs, scales, limit, threads).run();
}

}  // namespace shoestring
