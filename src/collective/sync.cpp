#include "shoestring/sync.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <string>
#include <utility>

#include "base/interrupt.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "collective/meeting.h"
#include "collective/sync_state.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr double kMostSaved = 0.05;  // of the budget, until the reserve is there

void check_layout(std::span<const Tensor> layout) {
  for (const Tensor& tensor : layout) {
    const DType dtype = tensor.dtype;
    if (dtype != DType::kFloat32 && dtype != DType::kFloat16 && dtype != DType::kBFloat16) {
      throw Unsupported("tensor " + quote(tensor.name) + " is " + std::string(dtype_name(dtype)) +
                        ", and not float32, float16 or bfloat16");
    }
    if (!is_possible(dtype, tensor.shape)) throw Error("a tensor's shape is beyond any memory");
  }
  if (std::ranges::all_of(layout, [](const Tensor& tensor) { return tensor.size() == 0; }))
    throw Error("there are no values to train");
}

std::vector<size_t> tensors_of_slabs(std::span<const Tensor> layout) {
  std::vector<size_t> tensors;
  for (const Slab& slab : cut_into_slabs(layout)) tensors.push_back(slab.tensor);
  return tensors;
}

}  // namespace

struct Sync::State {
  std::vector<Tensor> layout;
  SyncOptions options;
  std::shared_ptr<const SyncPlan> plan;
  // A meeting that is dropped may still be reading them.
  std::shared_ptr<std::vector<PackedWeights>> tensors;
  Gauge gauge;
  SyncCounts counts{};
  std::deque<std::shared_ptr<PartMeeting>> meetings{};

  const Part& part(size_t index) const {
    if (index >= plan->parts.size()) throw Error("there is no part " + std::to_string(index));
    return plan->parts[index];
  }

  void check(size_t index, Weights weights) const {
    if (weights.size() != part(index).slabs.size()) throw Error("give the weights of each slab");
  }

  // Calls `visit(packed, slab, i)` on threads. The other ranks do the same, so it is not stopped.
  template <class Visit>
  void for_each_slab(size_t index, Weights weights, const Visit& visit) {
    check(index, weights);
    const std::vector<Slab>& slabs = part(index).slabs;
    const Uninterrupted whole;
    parallel_for(slabs.size(), threads_for(slabs.size() * slabs[0].count, options.threads),
                 [&](size_t i) { visit((*tensors)[slabs[i].tensor], slabs[i], i); });
  }

  std::shared_ptr<PartMeeting> add_meeting(size_t index, std::vector<double> updates,
                                           bool is_closing) {
    const AllReduceOptions round{.rank = options.rank,
                                 .ranks = options.ranks,
                                 .threads = options.threads,
                                 .local_steps = static_cast<uint64_t>(plan->rule.period)};
    return meetings.emplace_back(
        std::make_shared<PartMeeting>(PartMeeting::Setting{plan, tensors, round}, index,
                                      std::move(updates), Trailer{is_closing, counts.credit}));
  }

  bool may_begin() const {
    return options.ranks > 1 && plan->budget > 0 && meetings.size() < plan->parts.size();
  }

  std::shared_ptr<PartMeeting> begin(Weights weights, bool is_closing) {
    if (!may_begin()) throw Error("there is no budget, or the part's last meeting has not landed");
    const DefaultFloatMode mode;
    const OuterRule& rule = plan->rule;
    const auto keep = static_cast<float>(1 / (1 + (rule.decay * rule.period)));
    const auto lead = static_cast<uint8_t>(std::round(rule.lead / PackedWeights::kLeadUnit));
    const size_t index = counts.next_part;
    std::vector<double> updates(weights.size());
    for_each_slab(index, weights, [&](PackedWeights& own, const Slab& slab, size_t i) {
      updates[i] = own.collect(slab.first, slab.count, weights[i], keep, lead);
    });
    counts.credit -= part(index).cost;
    counts.next_part = (index + 1) % plan->parts.size();
    counts.landing_steps.push_back(counts.steps + plan->delay);
    std::shared_ptr<PartMeeting> meeting = add_meeting(index, std::move(updates), is_closing);
    counts.bytes_sent += meeting->bytes_sent();
    return meeting;
  }
};

Sync::Sync(std::vector<Tensor> layout, const SyncOptions& options) {
  check_threads(options.threads);
  if (options.rank >= options.ranks) {
    throw Error("there is no rank " + std::to_string(options.rank) + " among " +
                std::to_string(options.ranks));
  }
  check_layout(layout);
  auto tensors = std::make_shared<std::vector<PackedWeights>>();
  for (Tensor& tensor : layout) {
    tensor = {std::move(tensor.name), tensor.dtype, std::move(tensor.shape)};
    tensors->emplace_back(tensor.dtype, tensor.size());
  }
  auto plan = std::make_shared<const SyncPlan>(plan_sync(layout, options.ranks, 0));
  Gauge gauge(tensors_of_slabs(layout));
  state_ = std::make_unique<State>(std::move(layout), options, std::move(plan), std::move(tensors),
                                   std::move(gauge));
}

Sync::Sync(Sync&& other) noexcept = default;
Sync& Sync::operator=(Sync&& other) noexcept = default;
Sync::~Sync() = default;

void Sync::set_budget(double bytes_per_step) {
  if (!(bytes_per_step > 0 && bytes_per_step < 0x1p62))
    throw Error("the budget must be above 0, and finite");
  if (!state_->meetings.empty()) throw Error("land all meetings before the budget changes");
  const DefaultFloatMode mode;
  state_->plan = std::make_shared<const SyncPlan>(
      plan_sync(state_->layout, state_->options.ranks, bytes_per_step));
  SyncCounts& counts = state_->counts;
  counts.next_part %= parts();
  // What was saved of a larger budget would be spent in a burst of meetings with nothing new.
  const double needed =
      state_->part(counts.next_part).cost + static_cast<double>(state_->options.reserve_bytes);
  counts.credit = std::min(counts.credit, needed);
  counts.budget = bytes_per_step;
}

double Sync::budget() const { return state_->plan->budget; }
SyncPeriod Sync::period() const { return {state_->plan->rule.period, state_->plan->delay}; }
size_t Sync::parts() const { return state_->plan->parts.size(); }
std::span<const Slab> Sync::slabs(size_t part) const { return state_->part(part).slabs; }

void Sync::share(size_t part, Weights weights) {
  const DefaultFloatMode mode;
  state_->for_each_slab(part, weights, [&](PackedWeights& own, const Slab& slab, size_t i) {
    if (own.share(slab.first, slab.count, weights[i])) return;
    throw NonFinite("tensor " + quote(state_->layout[slab.tensor].name) +
                    " holds a NaN, an infinity or a value over 1e30, and cannot be trained");
  });
}

void Sync::count_step() {
  SyncCounts& counts = state_->counts;
  ++counts.steps;
  counts.credit += counts.budget;
  counts.earned += counts.budget;
  counts.is_finished = state_->options.ranks == 1;
}

bool Sync::is_turn_due() const {
  if (!state_->may_begin()) return false;
  const SyncCounts& counts = state_->counts;
  const double reserve =
      std::min(static_cast<double>(state_->options.reserve_bytes), kMostSaved * counts.earned);
  // Enough must be left for a closing meeting. Half a byte allows for the rounding of the costs.
  const double closing = state_->part((counts.next_part + 1) % parts()).cost;
  return counts.credit + 0.5 >= state_->part(counts.next_part).cost + closing + reserve;
}

size_t Sync::next_part() const { return state_->counts.next_part; }

std::shared_ptr<Sync::Meeting> Sync::begin(Weights weights) {
  return state_->begin(weights, /*is_closing=*/false);
}

std::shared_ptr<Sync::Meeting> Sync::begin_closing(Weights weights) {
  return state_->begin(weights, /*is_closing=*/true);
}

std::vector<std::shared_ptr<Sync::Meeting>> Sync::meetings() const {
  return {state_->meetings.begin(), state_->meetings.end()};
}

bool Sync::is_landing_due() const {
  const SyncCounts& counts = state_->counts;
  return !counts.landing_steps.empty() && counts.landing_steps.front() <= counts.steps;
}

void Sync::land(Weights weights) {
  if (state_->meetings.empty()) throw Error("no meeting is under way");
  const std::shared_ptr<PartMeeting> meeting = state_->meetings.front();
  state_->check(meeting->part(), weights);
  SyncCounts& counts = state_->counts;
  state_->meetings.pop_front();
  counts.landing_steps.erase(counts.landing_steps.begin());
  const DefaultFloatMode mode;
  const Uninterrupted whole;
  meeting->land(weights, state_->gauge);
  if (!meeting->consensus().is_closing) return;
  // Ranks that have taken different numbers of steps go on in step.
  counts.credit = meeting->consensus().credit;
  counts.is_finished = true;
}

bool Sync::is_finished() const { return state_->counts.is_finished; }

void Sync::rejoin(size_t part, Weights weights) {
  if (!state_->meetings.empty()) throw Error("land all meetings first");
  const DefaultFloatMode mode;
  state_->for_each_slab(part, weights, [&](PackedWeights& own, const Slab& slab, size_t i) {
    own.rejoin(slab.first, slab.count, weights[i]);
  });
}

uint64_t Sync::steps() const { return state_->counts.steps; }
uint64_t Sync::bytes_sent() const { return state_->counts.bytes_sent; }

void Sync::charge(uint64_t bytes) {
  state_->counts.bytes_sent += bytes;
  state_->counts.credit -= static_cast<double>(bytes);
}

Progress Sync::progress() const { return state_->gauge.read(); }

Bytes Sync::save() const {
  return save_state(state_->counts, *state_->tensors, state_->layout, state_->options);
}

void Sync::load(ByteSpan saved) {
  const DefaultFloatMode mode;
  const std::vector<Tensor>& layout = state_->layout;
  auto [counts, tensors] = load_sync_state(saved, layout, state_->options);
  State loaded{
      layout,
      state_->options,
      std::make_shared<const SyncPlan>(plan_sync(layout, state_->options.ranks, counts.budget)),
      std::make_shared<std::vector<PackedWeights>>(std::move(tensors)),
      Gauge(tensors_of_slabs(layout)),
      counts};
  const size_t parts = loaded.plan->parts.size();
  const size_t under_way = counts.landing_steps.size();
  if (counts.next_part >= parts || under_way > (counts.budget > 0 ? parts : 0))
    throw_malformed("more parts or meetings than the budget has");
  for (size_t i = under_way; i > 0; --i) {
    const size_t index = (counts.next_part + parts - i) % parts;
    loaded.add_meeting(index, std::vector<double>(loaded.part(index).slabs.size()),
                       /*is_closing=*/false);
  }
  *state_ = std::move(loaded);
}

double budget_for_link(double bytes_per_second, double step_seconds, uint64_t values,
                       size_t ranks) {
  // A meeting may have only one step to be packed and sent in.
  constexpr double kBusyShare = 0.5;
  // Dense packets would train no better, and take longer to pack than many a step lasts.
  constexpr double kMostBits = kDenseBits / 2;
  return std::min(kBusyShare * bytes_per_second * step_seconds,
                  kMostBits / 8 * static_cast<double>(values) * std::max(copies_sent(ranks), 1.0));
}

}  // namespace shoestring
