#include "shoestring/all_reduce.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <string>

#include "base/interrupt.h"
#include "base/parallel.h"
#include "collective/gauge.h"
#include "collective/outer_rule.h"
#include "collective/round.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

std::vector<size_t> indices_up_to(size_t count) {
  std::vector<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), size_t{0});
  return indices;
}

// Calls `visit(piece, its values)`.
template <class Visit>
void for_each_piece(const Bucket& bucket, std::span<const float> values, const Visit& visit) {
  for (const Share& share : bucket.shares) {
    for (const Piece& piece : share.pieces) visit(piece, values.subspan(piece.offset, piece.count));
  }
}

}  // namespace

struct AllReduce::Plan {
  AllReduceOptions options;
  std::vector<Bucket> buckets;
  MoveRule rule;
  Gauge gauge;
  std::mutex gauge_mutex{};
};

AllReduce::AllReduce(const std::vector<Shape>& shapes, const AllReduceOptions& options) {
  check_threads(options.threads);
  if (options.rank >= options.ranks) {
    throw Error("there is no rank " + std::to_string(options.rank) + " among " +
                std::to_string(options.ranks));
  }
  plan_ = std::make_shared<Plan>(options, plan_buckets(shapes, options), MoveRule{},
                                 Gauge(indices_up_to(shapes.size())));
  if (options.local_steps == 0) return;
  double values = 0;
  for (const Bucket& bucket : plan_->buckets) values += static_cast<double>(bucket.values);
  plan_->rule = move_rule_for(8 * static_cast<double>(options.max_bytes) / values,
                              static_cast<double>(options.local_steps));
}

std::vector<size_t> AllReduce::bucket_lengths() const {
  std::vector<size_t> lengths(plan_->buckets.size());
  std::ranges::transform(plan_->buckets, lengths.begin(), &Bucket::tensors);
  return lengths;
}

uint64_t AllReduce::bytes_sent() const {
  const AllReduceOptions& options = plan_->options;
  uint64_t bytes = 0;
  for (const Bucket& bucket : plan_->buckets)
    bytes += bucket.bytes_sent(options.rank, options.ranks);
  return bytes;
}

Progress AllReduce::progress() const {
  const std::scoped_lock lock(plan_->gauge_mutex);
  return plan_->gauge.read();
}

void AllReduce::average(size_t bucket, std::span<float> values, std::span<const float> residual,
                        std::span<float> mean, const AllToAll& exchange) const {
  if (bucket >= plan_->buckets.size()) throw Error("there is no bucket " + std::to_string(bucket));
  const Bucket& plan = plan_->buckets[bucket];
  if (values.size() != plan.values || residual.size() != plan.values ||
      mean.size() != plan.values) {
    throw Error("bucket " + std::to_string(bucket) + " has " + std::to_string(plan.values) +
                " values, and so must each of its arrays");
  }
  const DefaultFloatMode mode;
  const Uninterrupted for_the_other_ranks;
  std::vector<Energies> energies(plan.tensors);
  const auto measure = [&](double Energies::* field) {
    for_each_piece(plan, values, [&](const Piece& piece, std::span<const float> own) {
      energies[piece.tensor].*field += energy_of(own);
    });
  };
  const bool are_moves = plan_->options.local_steps > 0;
  Magnitudes magnitudes = are_moves ? Magnitudes() : measure_gradients(plan, values);
  measure(&Energies::update);
  const auto keep = static_cast<float>(plan_->rule.keep);
  for (size_t i = 0; i < values.size(); ++i) values[i] += keep * residual[i];

  Round round(plan, plan_->options, values,
              are_moves ? measure_moves(plan, values) : std::move(magnitudes));
  round.exchange(exchange);
  round.finish(plan_->rule.gain, mean);

  measure(&Energies::unsent);
  size_t first = 0;
  for (size_t earlier = 0; earlier < bucket; ++earlier) first += plan_->buckets[earlier].tensors;
  const std::scoped_lock lock(plan_->gauge_mutex);
  for (size_t i = 0; i < plan.tensors; ++i) {
    energies[i].offered = round.offered()[i];
    plan_->gauge.note(first + i, energies[i]);
  }
}

}  // namespace shoestring
