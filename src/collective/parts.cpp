#include "collective/parts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/bytes.h"
#include "collective/packed_weights.h"
#include "collective/trailer.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// The working memory is a few parts' worth, and each part takes a round trip.
constexpr uint64_t kMostParts = 48;
constexpr uint64_t kLeastPartValues = 1 << 19;
constexpr uint64_t kSlabsInPart = 8;
// From this size on, packing a model with all care takes a noticeable share of a step.
constexpr uint64_t kLargeModelValues = 1 << 24;

// What gloo and TCP add to a message, counting the acknowledgements.
constexpr double kFraming = 500;
// Up to this share over the budget is left to framing. The rest comes out of the message.
constexpr double kFramingAllowance = 0.2;
// The period grows up to threefold for messages to have this many bytes,
constexpr double kGoodMessage = 2400;
// and as far as it must for them to have this many.
constexpr double kLeastMessage = 900;
constexpr double kLongestPeriod = 1e6;
// One step to pack and one to send. Each further step before a meeting lands costs some loss.
constexpr double kLongestDelay = 2;

uint64_t values_in(std::span<const Tensor> layout) {
  uint64_t values = 0;
  for (const Tensor& tensor : layout) values += tensor.size();
  return values;
}

double messages_sent(size_t ranks) {
  return static_cast<double>((ranks - 1) * (shares_among(Route::kAuto, ranks) > 1 ? 2 : 1));
}

uint64_t width_of(const Tensor& tensor) {
  const auto first = std::ranges::find_if(tensor.shape, [](uint64_t length) { return length > 1; });
  return first == tensor.shape.end() ? 1 : tensor.size() / *first;
}

// The codec gains from knowing the rows.
Shape shape_of(const Slab& slab, const Tensor& tensor) {
  const uint64_t width = width_of(tensor);
  if (slab.first % width != 0 || slab.count % width != 0) return {slab.count};
  return {slab.count / width, width};
}

// Each slab goes to the part that has the fewest values so far.
std::vector<Part> deal(std::span<const Slab> slabs, std::span<const size_t> rows, size_t count) {
  std::vector<Part> parts(std::min(count, rows.size()));
  std::vector<uint64_t> loads(parts.size());
  for (const size_t row : rows) {
    const auto lightest = static_cast<size_t>(std::ranges::min_element(loads) - loads.begin());
    loads[lightest] += slabs[row].count;
    parts[lightest].slabs.push_back(slabs[row]);
    parts[lightest].rows.push_back(row);
  }
  return parts;
}

// Each cohort gets its share of about `count` parts, and at least one.
std::vector<Part> deal_by_cohort(std::span<const Slab> slabs, std::span<const size_t> cohorts,
                                 size_t count) {
  std::map<size_t, std::vector<size_t>> rows;
  std::map<size_t, double> values;
  double total = 0;
  for (size_t row = 0; row < slabs.size(); ++row) {
    const size_t cohort = cohorts.empty() ? 0 : cohorts[slabs[row].tensor];
    rows[cohort].push_back(row);
    values[cohort] += static_cast<double>(slabs[row].count);
    total += static_cast<double>(slabs[row].count);
  }
  std::vector<Part> parts;
  for (const auto& [cohort, own] : rows) {
    const auto share =
        static_cast<size_t>(std::round(static_cast<double>(count) * values[cohort] / total));
    std::ranges::move(deal(slabs, own, std::max<size_t>(share, 1)), std::back_inserter(parts));
    parts.back().is_minor = share == 0;
  }
  return parts;
}

// Its cap is `wanted`, or the least that leaves room beside the headers.
Bucket bucket_for(const std::vector<Shape>& shapes, size_t ranks, uint64_t& wanted) {
  const auto plan = [&] {
    return plan_buckets(shapes,
                        {.ranks = ranks, .max_bytes = wanted, .bucket_values = UINT64_MAX})[0];
  };
  try {
    return plan();
  } catch (const BudgetTooSmall& error) {
    wanted = error.minimum();
    return plan();
  }
}

// `budget` is for one value and step. Gives false if it leaves no room beside the headers.
bool size_messages(Part& part, std::span<const Tensor> layout, size_t ranks, const OuterRule& rule,
                   double budget) {
  std::vector<Shape> shapes;
  double values = 0;
  for (const Slab& slab : part.slabs) {
    shapes.push_back(shape_of(slab, layout[slab.tensor]));
    values += static_cast<double>(slab.count);
  }
  part.cost = budget * rule.period * values;
  const double messages = messages_sent(ranks);
  const double bytes =
      std::min(part.cost, ((1 + kFramingAllowance) * part.cost) - (kFraming * messages));
  // A minor part pays for its framing on top, which makes all turns come a little later.
  const double affordable =
      (part.is_minor ? part.cost : std::max(bytes - (kTrailerSize * messages), 0.0)) /
      copies_sent(ranks);
  const double overhead = messages * (kTrailerSize + (part.is_minor ? kFraming : 0));
  auto cap = static_cast<uint64_t>(std::min(affordable, rule.bits / 8 * rule.period * values));
  part.bucket = bucket_for(shapes, ranks, cap);
  for (Share& share : part.bucket.shares)
    share.prefers_speed = values_in(layout) >= kLargeModelValues;
  if (static_cast<double>(cap) > affordable && !part.is_minor) return false;
  // The owner of a share with more headers than the others sends more.
  for (size_t rank = 0; rank < ranks; ++rank) {
    const auto sent = static_cast<double>(part.bucket.bytes_sent(rank, ranks));
    part.cost = std::max(part.cost, sent + overhead);
  }
  return true;
}

}  // namespace

double copies_sent(size_t ranks) {
  return messages_sent(ranks) / static_cast<double>(shares_among(Route::kAuto, ranks));
}

std::vector<Slab> cut_into_slabs(std::span<const Tensor> layout) {
  constexpr uint64_t kGroup = PackedWeights::kGroup;
  const uint64_t most = std::max(values_in(layout) / kMostParts, kLeastPartValues) / kSlabsInPart;
  std::vector<Slab> slabs;
  for (size_t index = 0; index < layout.size(); ++index) {
    const uint64_t values = layout[index].size();
    if (values == 0) continue;
    const uint64_t whole_rows = std::lcm(width_of(layout[index]), kGroup);
    const uint64_t unit = whole_rows <= most ? whole_rows : kGroup;
    const uint64_t size = round_up(divide_up(values, divide_up(values, most)), unit);
    for (uint64_t first = 0; first < values; first += size)
      slabs.push_back({index, first, std::min(size, values - first)});
  }
  return slabs;
}

SyncPlan plan_sync(std::span<const Tensor> layout, std::span<const size_t> cohorts, size_t ranks,
                   double budget) {
  const std::vector<Slab> slabs = cut_into_slabs(layout);
  const auto values = static_cast<double>(values_in(layout));
  const auto most_parts = std::clamp<uint64_t>(values_in(layout) / kLeastPartValues, 1, kMostParts);
  if (budget == 0 || ranks == 1)
    return {.budget = budget, .parts = deal_by_cohort(slabs, cohorts, most_parts)};

  const OuterRule rule =
      outer_rule_for(8 * budget / copies_sent(ranks) / values, shares_among(Route::kAuto, ranks));
  const double per_step = budget / messages_sent(ranks);  // in a message, if there is one part
  double period = std::max(
      {rule.period, std::min(kGoodMessage / per_step, 3 * rule.period), kLeastMessage / per_step});
  while (period <= kLongestPeriod) {
    const double fitting =
        std::min(period * per_step / kGoodMessage, static_cast<double>(most_parts));
    SyncPlan plan{
        budget, stretched(rule, period),
        static_cast<uint64_t>(std::min(std::ceil(period / 3), kLongestDelay)),
        deal_by_cohort(slabs, cohorts, std::max<size_t>(static_cast<size_t>(fitting), 1))};
    const auto fits = [&](Part& part) {
      return size_messages(part, layout, ranks, plan.rule, budget / values);
    };
    if (std::ranges::all_of(plan.parts, fits)) return plan;
    period *= 1.125;
  }
  throw Error(
      "the budget is too small for this model: the ranks would not meet in a million steps");
}

}  // namespace shoestring
