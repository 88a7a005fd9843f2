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
constexpr double kMostRepaid = 0.2;  // of it, so that a large debt does not stop all meetings

void check_place(size_t rank, size_t ranks) {
  if (rank >= ranks)
    throw Error("there is no rank " + std::to_string(rank) + " among " + std::to_string(ranks));
}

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
  double pace = 1;
  double samples = 1;

  std::shared_ptr<const SyncPlan> plan_for(size_t ranks, double budget) const {
    const DefaultFloatMode mode;
    return std::make_shared<const SyncPlan>(plan_sync(layout, options.cohorts, ranks, budget));
  }

  void follow(std::shared_ptr<const SyncPlan> next) {
    plan = std::move(next);
    counts.budget = plan->budget;
    counts.next_part %= plan->parts.size();
    counts.sizes.resize(plan->parts.size(), counts.sizes.empty() ? PartSizes{} : counts.sizes[0]);
  }

  template <class Float>
  PackedWeights& tensor_for(size_t index, const SyncValues<Float>& values) const {
    if (index >= tensors->size()) throw Error("there is no tensor " + std::to_string(index));
    PackedWeights& own = (*tensors)[index];
    for (const std::span<Float> each : {values.shared, values.residual, values.update}) {
      if (each.size() != own.size()) throw Error("give as many values as the tensor has");
    }
    return own;
  }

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
                                           const Trailer& own) {
    const AllReduceOptions round{.rank = options.rank,
                                 .ranks = options.ranks,
                                 .threads = options.threads,
                                 .local_steps = static_cast<uint64_t>(plan->rule.period)};
    return meetings.emplace_back(std::make_shared<PartMeeting>(
        PartMeeting::Setting{plan, tensors, round}, index, std::move(updates), own));
  }

  bool may_begin() const {
    return options.ranks > 1 && plan->budget > 0 && meetings.size() < plan->parts.size();
  }

  // Gives the energy of each slab's update.
  std::vector<double> collect(size_t index, Weights weights, double decay, double lead) {
    const DefaultFloatMode mode;
    const auto keep = static_cast<float>(1 / (1 + decay));
    const auto rounded = static_cast<uint8_t>(std::round(lead * PackedWeights::kWholeLead));
    std::vector<double> updates(weights.size());
    for_each_slab(index, weights, [&](PackedWeights& own, const Slab& slab, size_t i) {
      updates[i] = own.collect(slab.first, slab.count, weights[i], keep, rounded);
    });
    return updates;
  }

  float size_of(size_t index, std::span<const double> updates) const {
    double square = 0;
    double values = 0;
    for (const double energy : updates) square += energy;
    for (const Slab& slab : part(index).slabs) values += static_cast<double>(slab.count);
    square /= values;
    return square < 1e60 ? static_cast<float>(std::sqrt(square) / pace) : NAN;
  }

  Report report_on(size_t index, std::span<const double> updates) {
    PartSizes& sizes = counts.sizes[index];
    const float size = size_of(index, updates) + std::exchange(sizes.unreported, 0.0F);
    return {static_cast<float>(pace * samples), size, sizes.history.is_sudden(size)};
  }

  std::shared_ptr<PartMeeting> begin(Weights weights, bool is_closing) {
    if (!may_begin()) throw Error("there is no budget, or the part's last meeting has not landed");
    const OuterRule& rule = plan->rule;
    const size_t index = counts.next_part;
    std::vector<double> updates =
        collect(index, weights, counts.is_finished ? 0 : rule.decay * rule.period, rule.lead);
    counts.credit -= part(index).cost;
    counts.next_part = (index + 1) % plan->parts.size();
    const Trailer own{static_cast<uint8_t>(counts.meetings++), is_closing,
                      std::exchange(counts.is_finished, false), counts.credit,
                      report_on(index, updates)};
    counts.flights.push_back({counts.clock + static_cast<double>(plan->delay), own});
    std::shared_ptr<PartMeeting> meeting = add_meeting(index, std::move(updates), own);
    counts.bytes_sent += meeting->bytes_sent();
    return meeting;
  }
};

Sync::Sync(std::vector<Tensor> layout, const SyncOptions& options) {
  check_threads(options.threads);
  check_place(options.rank, options.ranks);
  check_layout(layout);
  if (!options.cohorts.empty() && options.cohorts.size() != layout.size())
    throw Error("give a cohort for each tensor, or for none");
  auto tensors = std::make_shared<std::vector<PackedWeights>>();
  for (Tensor& tensor : layout) {
    tensor = {std::move(tensor.name), tensor.dtype, std::move(tensor.shape)};
    tensors->emplace_back(tensor.dtype, tensor.size());
  }
  Gauge gauge(tensors_of_slabs(layout));
  state_ = std::make_unique<State>(std::move(layout), options, nullptr, std::move(tensors),
                                   std::move(gauge));
  state_->follow(state_->plan_for(options.ranks, 0));
}

Sync::Sync(Sync&& other) noexcept = default;
Sync& Sync::operator=(Sync&& other) noexcept = default;
Sync::~Sync() = default;

void Sync::set_budget(double bytes_per_step) {
  if (std::isnan(bytes_per_step) || bytes_per_step <= 0 || bytes_per_step >= 0x1p62)
    throw Error("the budget must be above 0, and finite");
  if (!state_->meetings.empty()) throw Error("land all meetings before the budget changes");
  state_->follow(state_->plan_for(state_->options.ranks, bytes_per_step));
  SyncCounts& counts = state_->counts;
  // What was saved of a larger budget would be spent in a burst of meetings with nothing new.
  const double needed =
      state_->part(counts.next_part).cost + static_cast<double>(state_->options.reserve_bytes);
  counts.credit = std::min(counts.credit, needed);
}

void Sync::set_pace(double pace, double samples) {
  if (std::isnan(pace) || pace < 1e-3 || pace > 1) throw Error("pace must be from 0.001 to 1");
  if (!is_weight(samples) || samples < 1) throw Error("samples must be from 1 to 1e12");
  state_->pace = pace;
  state_->samples = samples;
}

void Sync::regroup(size_t rank, size_t ranks) {
  check_place(rank, ranks);
  state_->follow(state_->plan_for(ranks, budget()));
  state_->options.rank = rank;
  state_->options.ranks = ranks;
  state_->meetings.clear();
  SyncCounts& counts = state_->counts;
  counts.flights.clear();
  counts.credit = 0;
  counts.next_part = counts.meetings = 0;
}

double Sync::budget() const { return state_->plan->budget; }
double Sync::period() const { return state_->plan->rule.period; }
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
  counts.clock += 1 / state_->pace;
  const double earned = counts.budget / state_->pace;
  const double repaid = std::min(counts.debt, kMostRepaid * earned);
  counts.earned += earned;
  counts.credit += earned - repaid;
  counts.debt -= repaid;
  counts.is_finished = false;
}

size_t Sync::turns_due() const {
  const bool in_batches = state_->options.in_batches;
  if (!state_->may_begin() || (in_batches && !state_->meetings.empty())) return 0;
  const SyncCounts& counts = state_->counts;
  const double reserve =
      std::min(static_cast<double>(state_->options.reserve_bytes), kMostSaved * counts.earned);
  const auto cost_of = [&](size_t turn) {
    return state_->part((counts.next_part + turn) % parts()).cost;
  };
  // Enough must be left for a closing meeting. Half a byte allows for the rounding of the costs.
  size_t turns = 0;
  for (double left = counts.credit + 0.5 - reserve;
       turns + state_->meetings.size() < parts() && left >= cost_of(turns) + cost_of(turns + 1);)
    left -= cost_of(turns++);
  if (!in_batches) return turns;
  return turns >= batch() ? batch() : 0;
}

size_t Sync::batch() const {
  const SyncPlan& plan = *state_->plan;
  if (plan.delay == 0) return 0;
  const double turns = static_cast<double>(parts() * plan.delay) / plan.rule.period;
  return std::min(static_cast<size_t>(std::ceil(turns)), parts());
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
  return !counts.flights.empty() && counts.flights.front().landing <= counts.clock;
}

void Sync::land(Weights weights) {
  if (state_->meetings.empty()) throw Error("no meeting is under way");
  const std::shared_ptr<PartMeeting> meeting = state_->meetings.front();
  state_->check(meeting->part(), weights);
  SyncCounts& counts = state_->counts;
  state_->meetings.pop_front();
  counts.flights.erase(counts.flights.begin());
  const DefaultFloatMode mode;
  const Uninterrupted whole;
  switch (meeting->land(weights, state_->gauge)) {
    case Landing::kHeard:
      counts.sizes[meeting->part()].history.note(meeting->own().report.size);
      break;
    case Landing::kLeftOut:
      ++counts.left_out;
      break;
    case Landing::kAllIdle:
      break;
  }
  if (!std::ranges::all_of(meeting->trailers(), &Trailer::is_closing)) return;
  // Ranks that have taken different numbers of steps go on in step.
  counts.credit = std::ranges::max(meeting->trailers(), {}, &Trailer::credit).credit;
  counts.is_finished = true;
}

void Sync::drop_updates(size_t part, Weights weights) {
  const DefaultFloatMode mode;
  state_->for_each_slab(part, weights, [&](PackedWeights& own, const Slab& slab, size_t i) {
    own.drop_update(slab.first, slab.count, weights[i]);
  });
}

bool Sync::is_finished() const { return state_->counts.is_finished; }

bool Sync::rejoin(size_t part, Weights weights) {
  if (!state_->meetings.empty()) throw Error("land all meetings first");
  const float size = state_->size_of(part, state_->collect(part, weights, 0, 0));
  if (std::isnan(size)) return false;
  state_->counts.sizes[part].unreported += size;
  return true;
}

uint64_t Sync::steps() const { return state_->counts.steps; }
void Sync::set_steps(uint64_t steps) { state_->counts.steps = steps; }
uint64_t Sync::left_out() const { return state_->counts.left_out; }
uint64_t Sync::bytes_sent() const { return state_->counts.bytes_sent; }

void Sync::charge(uint64_t bytes) {
  SyncCounts& counts = state_->counts;
  const double paid = std::clamp(counts.credit, 0.0, static_cast<double>(bytes));
  counts.bytes_sent += bytes;
  counts.credit -= paid;
  counts.debt += static_cast<double>(bytes) - paid;
}

Progress Sync::progress() const { return state_->gauge.read(); }

Bytes Sync::save() const {
  return save_state(state_->counts, *state_->tensors, state_->layout, state_->options);
}

void Sync::read_values(size_t tensor, const void* weights, const SyncValues<float>& values) const {
  const DefaultFloatMode mode;
  state_->tensor_for(tensor, values).read_values(weights, values);
}

void Sync::load(ByteSpan saved) {
  State& state = *state_;
  auto [counts, leads] = load_sync_state(saved, state.layout, state.options);
  std::shared_ptr<const SyncPlan> plan = state.plan_for(state.options.ranks, counts.budget);
  const size_t parts = plan->parts.size();
  const size_t under_way = counts.flights.size();
  if (counts.next_part >= parts || under_way > (plan->delay > 0 ? parts : 0))
    throw_malformed("more parts or meetings than the budget has");

  state.counts = std::move(counts);
  state.follow(std::move(plan));
  state.gauge = Gauge(tensors_of_slabs(state.layout));
  for (size_t i = 0; i < leads.size(); ++i)
    std::ranges::copy(leads[i], (*state.tensors)[i].leads().begin());
  state.meetings.clear();
  for (size_t i = 0; i < under_way; ++i) {
    const size_t index = (state.counts.next_part + parts - under_way + i) % parts;
    state.add_meeting(index, std::vector<double>(state.part(index).slabs.size()),
                      state.counts.flights[i].own);
  }
}

void Sync::write_values(size_t tensor, void* weights, const SyncValues<const float>& values) {
  const DefaultFloatMode mode;
  state_->tensor_for(tensor, values).write_values(weights, values);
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
