// The setting that is searched is the fineness, -log2(step), with which the size rises.
#include "exchange/step_search.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "codecs/auto/auto.h"
#include "exchange/approach.h"

namespace shoestring {
namespace {

// Spreads consecutive numbers evenly over [0, 1).
double scatter(size_t index) {
  return std::fmod(static_cast<double>(index) * std::numbers::phi, 1);
}

// A part's forecast, scaled to agree with its latest real encoding.
struct Estimate {
  double log_scale;  // log2 of the part's step at fineness 0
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
  StepSearch(Drafts drafts, std::span<const double> scales, uint64_t limit, int threads)
      : drafts_(drafts),
        limit_(static_cast<double>(limit)),
        threads_(threads),
        cost_(static_cast<double>(cost_of(drafts))),
        room_(limit_ - cost_) {
    struct Shuffled {
      double key;
      Part part;
      double log_scale;
    };
    std::vector<Shuffled> shuffled;
    for (size_t i = 0; i < drafts.size(); ++i) {
      for (const Part& part : parts_of(drafts.subspan(i, 1))) {
        // Steps differ by up to 0.5%, so that tiles of equal values do not all switch on at once.
        const double key = scatter(shuffled.size());
        shuffled.push_back(
            {key, part, std::log2(std::clamp(scales[i], DBL_MIN, DBL_MAX)) + (key / 128)});
      }
    }
    // Any prefix of the parts is now a fair sample of them.
    std::ranges::sort(shuffled, {}, &Shuffled::key);
    for (const auto& [key, part, log_scale] : shuffled) {
      parts_.push_back(part);
      estimates_.push_back({log_scale, part.draft->coarsest_step});
      if (part.peak() == 0) continue;
      range_.low = std::min(range_.low, log_scale - std::log2(part.peak()) - 2);
      range_.high = std::max(range_.high, log_scale + kMaxStepExponent);
    }
  }

  void run() {
    if (range_.low > range_.high) return;  // Only the signs of zeros differ.
    // A pass over all values is too much to pay for what little the factors may have left.
    if (room_ <= (drafts_[0]->update.hurried ? limit_ / 40 : 0)) {
      code_coarsest();
      return;
    }
    if (values_in(drafts_) >= kLargeValues && parts_.size() >= 4 && run_in_one_pass()) return;

    double best = range_.low;
    const auto lands = [&] {
      const size_t all = parts_.size();
      return approach(
          ceiling(), range_, [&](double fineness) { return predict(all, fineness); },
          [&](double fineness) { return encode(0, all, best = fineness); });
    };
    bool fits = lands();
    // The size jumps where a tile turns to the dense form, above all if its signs follow a pattern.
    if (fits && falls_short()) {
      shuns_dense_form_ = true;
      fits = lands();
    }
    if (!fits) {
      code_coarsest();
      return;
    }
    if (falls_short()) top_up(best);
  }

 private:
  Ceiling ceiling() const { return {limit_, std::max(limit_ / 256, 4.0)}; }

  // Codes only the drafts that have a coarsest step. If even those do not fit, their steps grow.
  void code_coarsest() {
    constexpr int kTries = 8;
    for (int tries = 0; tries < kTries; ++tries) {
      if (encode(0, parts_.size(), range_.low) <= limit_) return;
      for (Estimate& estimate : estimates_) estimate.coarsest_step *= std::numbers::sqrt2;
    }
    for (const Part& part : parts_) release(part.bytes());
  }

  bool falls_short() const { return limit_ - cost_ > limit_ / 40 && limit_ >= 500; }

  // Values of just a few magnitudes can make the size jump past the limit. What is left then buys
  // exact values, as many as fit, from the start of each tile.
  void top_up(double fineness) {
    const double floor = cost_;
    double most = 0;
    for (const Draft* draft : drafts_) most += static_cast<double>(draft->entry.tensor.nbytes());
    const auto measure = [&](double share) {
      verbatim_share_ = share;
      return encode(0, parts_.size(), fineness);
    };
    const auto predict = [&](double share) {
      return floor + (share * (verbatim_share_ > 0 ? (cost_ - floor) / verbatim_share_ : most));
    };
    if (!approach(ceiling(), {0, 1}, predict, measure)) measure(0);
  }

  // Calibrates on a few parts, and codes the others in two waves, the second making up for the
  // first. The first few are then coded again to meet the limit. So steps end up a few percent
  // apart, which adds only a second-order error.
  bool run_in_one_pass() {
    constexpr double kMaxDetour = 0.3;  // in octaves of the step
    constexpr double kLeverage = 6;     // the bytes coded again, for each byte of a miss
    const size_t all = parts_.size();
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
    const auto lands_with = [&](size_t count) {
      const bool fits = approach(
          loose, near, [&](double setting) { return predict(count, setting); },
          [&](double setting) { return encode(0, count, setting); });
      return fits && limit_ - cost_ <= 2 * loose.slack;
    };
    const size_t few = std::max(pilot, prefix_with(kLeverage * miss, fineness));
    return lands_with(few) || (few < open && lands_with(open));
  }

  // The grain on both sides of the correction keeps a forecast of next to nothing from ruling it.
  double forecast(size_t i, double fineness) const {
    const Forecast& forecast = parts_[i].forecast();
    return forecast.bytes(estimates_[i].step(fineness)) + forecast.grain();
  }

  double corrected(size_t i, double fineness) const {
    const double bytes = forecast(i, fineness) * estimates_[i].correction;
    return std::max(bytes - parts_[i].forecast().grain(), 0.0);
  }

  // Gives parts that are yet to be coded the mean correction of those that have been.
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

  // How many parts from the start it takes to have this many bytes. At least two, for threads.
  size_t prefix_with(double bytes, double fineness) const {
    size_t count = 0;
    for (; count < parts_.size() && (bytes > 0 || count < 2); ++count) {
      bytes -= corrected(count, fineness);
    }
    return count;
  }

  // The total cost if the first `count` parts were coded again.
  double predict(size_t count, double fineness) const {
    double cost = cost_;
    for (size_t i = 0; i < count; ++i) {
      cost += corrected(i, fineness) - static_cast<double>(parts_[i].bytes().size());
    }
    return cost;
  }

  // Codes parts `first` to `last` and returns the total cost.
  double encode(size_t first, size_t last, double fineness) {
    for_each_part(std::span(parts_).subspan(first, last - first), threads_, [&](size_t offset) {
      const size_t i = first + offset;
      const Part& part = parts_[i];
      const double step = estimates_[i].step(fineness);
      release(part.bytes());
      const Tile tile = part.tile();
      const auto verbatim =
          static_cast<size_t>((verbatim_share_ * static_cast<double>(tile.count)) + scatter(i));
      if (part.peak() > step / 2 || verbatim != 0) {
        part.bytes() = encode_auto(part.draft->update, tile, step, {verbatim, shuns_dense_form_});
      }
      estimates_[i].correction =
          (static_cast<double>(part.bytes().size()) + part.forecast().grain()) /
          forecast(i, fineness);
    });
    cost_ = static_cast<double>(cost_of(drafts_));
    return cost_;
  }

  Drafts drafts_;
  double limit_;
  int threads_;
  double cost_;
  double room_;  // what the factors leave of the limit
  std::vector<Part> parts_;
  std::vector<Estimate> estimates_;
  Interval range_{DBL_MAX, -DBL_MAX};  // from where all free levels are zero to the finest step
  double verbatim_share_ = 0;
  bool shuns_dense_form_ = false;
};

}  // namespace

void fill_with_auto(Drafts drafts, Steps steps, uint64_t limit, int threads) {
  clear(drafts);
  std::vector<double> scales;
  for (const Draft* draft : drafts) {
    scales.push_back(steps == Steps::kShared ? draft->scale : draft->root_mean_square());
  }
  fill_tiles(drafts, scales, limit, threads);
}

void fill_tiles(Drafts drafts, std::span<const double> scales, uint64_t limit, int threads) {
  StepSearch(drafts, scales, limit, threads).run();
}

}  // namespace shoestring
