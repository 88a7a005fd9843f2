// The server's side: making plans, and decoding sums.
//
// As in PowerSGD (Vogels et al., 2019), a matrix is projected along its rows in one round and along
// its columns in the next. The coefficients of each sum are the next round's directions.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "base/dtype.h"
#include "base/tensor.h"
#include "base/text.h"
#include "policy/roles.h"
#include "shoestring/error.h"
#include "shoestring/summable.h"
#include "summable/plan.h"
#include "summable/ranks.h"
#include "summable/rotation.h"

namespace shoestring {
namespace {

// Ranges for values whose size is not known yet. A word resolves a millionth of its range.
constexpr double kFirstRange = 4;
constexpr double kFirstExactRange = 1 << 24;
constexpr double kLeastExactRange = 1 << 16;

// What the sums so far have shown of one tensor. Arrays go by `Lines::are_columns`.
struct History {
  Lines lines;  // for the next plan
  bool is_exact = false;
  std::array<Basis, 2> bases{};
  std::array<double, 2> norms{};  // of one sender's weighted coefficients, or 0 if unknown
  bool is_idle = false;           // whether no sender has changed it, as if it were frozen

  double norm() const {
    const double own = norms.at(lines.are_columns ? 1 : 0);
    return own > 0 ? own : std::max(norms[0], norms[1]);
  }
};

double range_for(const History& history, const TensorPlan& tensor, const SumPlan& plan) {
  if (history.norm() == 0) return history.is_exact ? kFirstExactRange : kFirstRange;
  const double size = history.norm() / std::sqrt(static_cast<double>(tensor.count()));
  if (history.is_exact) return std::max(kLeastExactRange, 1024 * size);
  if (plan.is_private)
    return 256 * size;  // The size is the mean's, and one sender's may be larger.
  // Few levels must be spent near zero. Many can leave room for a sender with a large update.
  const auto reach = static_cast<double>(plan.layout_for(tensor.precision).reach());
  return size * (1 + (1.6 * std::sqrt(reach)));
}

// Takes the sums of values off the front of a list, as shares of their range.
class SumReader {
 public:
  SumReader(const SumPlan& plan, std::span<const uint64_t> sum) : plan_(plan) {
    if (sum.size() != plan.words()) {
      throw CorruptPacket("the sum has " + std::to_string(sum.size()) + " words, and the plan " +
                          std::to_string(plan.words()));
    }
    if (sum[0] == 0 || sum[0] > plan.senders || sum[1] != sum[0] * plan.check_word) {
      throw CorruptPacket("this is not a sum of the words of 1 to " + std::to_string(plan.senders) +
                          " senders for the latest plan");
    }
    senders_ = sum[0];
    rest_ = sum.subspan(2);
  }

  size_t senders() const { return senders_; }

  std::vector<float> read(size_t count, Precision precision, double scale) {
    const WordLayout layout = plan_.layout_for(precision);
    const bool has_two = precision == Precision::kTwoWords;
    const std::vector<int64_t> digits = layout.read(rest_, has_two ? 2 * count : count, senders_);
    rest_ = rest_.subspan(plan_.words_for(precision, count));
    const auto reach = static_cast<double>(layout.reach());
    const auto digit = [&](size_t i) { return static_cast<double>(digits[i]); };
    std::vector<float> values(count);
    for (size_t i = 0; i < count; ++i) {
      const double level = has_two ? digit(2 * i) + (digit((2 * i) + 1) / (2 * reach)) : digit(i);
      values[i] = static_cast<float>(level / reach * scale);
    }
    return values;
  }

 private:
  const SumPlan& plan_;
  std::span<const uint64_t> rest_;
  size_t senders_ = 0;
};

// The next round goes along the other axis. Its directions are these coefficients' own, and then
// the ones that it had last time.
void turn(History& history, const TensorPlan& tensor, std::span<const float> coefficients) {
  if (tensor.rank == 0) return;
  history.bases.at(tensor.lines.are_columns ? 1 : 0) = tensor.basis;
  Basis& other = history.bases.at(tensor.lines.are_columns ? 0 : 1);
  Basis next = principal_basis(coefficients, tensor.lines.count());
  next.extend(other.values(), std::max(next.rank(), other.rank()));
  other = std::move(next);
  history.lines.are_columns = !tensor.lines.are_columns;
}

}  // namespace

struct SumPlanner::State {
  Tensors model;  // as float32, with no values
  SumOptions options;
  std::vector<History> histories{};
  uint64_t rounds = 0;
  std::optional<SumPlan> open{};
  std::optional<SumPlan> finished{};
  double usual_weight = 1;  // in that round
};

SumPlanner::SumPlanner(const Tensors& model, const SumOptions& options)
    : state_(std::make_unique<State>(checked(model), options)) {
  const std::vector<Role> roles = assign_roles(options.roles, state_->model, nullptr);
  for (size_t i = 0; i < roles.size(); ++i) {
    Tensor& tensor = state_->model.items[i];
    if (value_type(tensor.dtype) != tensor.dtype)
      throw Unsupported("tensor " + quote(tensor.name) + " is complex, and cannot be summed");
    Lines lines = rows_of(tensor.shape);
    lines.are_columns = lines.columns < lines.rows;  // The first round has the fewest to spare.
    const bool is_statistic = roles[i] == Role::kBuffer && tensor.shape.size() <= 1;
    state_->histories.push_back({lines, is_statistic || !is_float(tensor.dtype)});
    tensor = {.name = tensor.name, .shape = tensor.shape};
  }
}

SumPlanner::SumPlanner(SumPlanner&&) noexcept = default;
SumPlanner& SumPlanner::operator=(SumPlanner&&) noexcept = default;
SumPlanner::~SumPlanner() = default;

Bytes SumPlanner::plan(size_t senders, uint32_t max_word) {
  State& state = *state_;
  if (senders < 1 || senders > kMaxSenders)
    throw Error("the senders must number from 1 to " + std::to_string(kMaxSenders));
  if (max_word < kLeastMaxWord)
    throw Error("a word must reach at least " + std::to_string(kLeastMaxWord));
  SumPlan next{senders, max_word, state.options.is_private, state.rounds, hash_layout(state.model)};
  std::vector<bool> may_grow;
  for (const History& history : state.histories) {
    const bool is_known = history.norm() > 0 && state.options.max_words && !next.is_private;
    const Precision rotated = is_known ? Precision::kDigit : Precision::kWord;
    next.tensors.push_back(
        {.lines = history.lines, .precision = history.is_exact ? Precision::kTwoWords : rotated});
    may_grow.push_back(!history.is_idle);
  }
  if (state.options.max_words) choose_ranks(next, may_grow, *state.options.max_words);

  for (size_t i = 0; i < next.tensors.size(); ++i) {
    TensorPlan& tensor = next.tensors[i];
    const History& history = state.histories[i];
    const auto log_range = std::lround(8 * std::log2(range_for(history, tensor, next)));
    tensor.log_range = std::clamp(static_cast<int>(log_range), -kMaxLogRange, kMaxLogRange);
    tensor.basis = Basis(tensor.lines.length());
    tensor.basis.extend(history.bases.at(tensor.lines.are_columns ? 1 : 0).values(), tensor.rank);
    tensor.basis.extend_at_random(tensor.rank, next.seed_for(i));
  }
  Bytes bytes = write_plan(next);
  state.open = read_plan(bytes, state.model);
  ++state.rounds;
  return bytes;
}

DecodedSum SumPlanner::finish(std::span<const uint64_t> sum) {
  State& state = *state_;
  if (!state.open) throw Error("no round is open; call plan first");
  const SumPlan& agreed = *state.open;
  SumReader reader(agreed, sum);
  const auto senders = static_cast<double>(reader.senders());
  const std::vector<float> tallies = reader.read(agreed.tallies(), Precision::kTwoWords, 1);
  const double weight = tallies[SumPlan::kWeight] * kMaxSummandWeight;
  if (weight <= 0) throw Error("the senders' total weight is zero");

  DecodedSum decoded{allocate_tensors(state.model), reader.senders(),
                     tallies[SumPlan::kClipped] / senders};
  std::vector<History> histories = state.histories;
  for (size_t i = 0; i < histories.size(); ++i) {
    const TensorPlan& tensor = agreed.tensors[i];
    std::vector<float> values =
        reader.read(tensor.count(), tensor.precision, tensor.range() / weight);
    if (tensor.precision != Precision::kTwoWords) unrotate(values, agreed.seed_for(i));
    auto* mean = reinterpret_cast<float*>(writable(decoded.mean.items[i]));
    if (tensor.rank > 0) {
      tensor.basis.expand(values, tensor.lines, mean);
    } else {
      std::ranges::copy(values, mean);
    }
    if (agreed.is_private) continue;

    const double energy = std::max<double>(tallies[SumPlan::kEnergies + i], 0) / senders;
    History& history = histories[i];
    history.is_idle = energy == 0 && std::ranges::all_of(values, [](float v) { return v == 0; });
    history.norms.at(tensor.lines.are_columns ? 1 : 0) =
        std::sqrt(energy * static_cast<double>(values.size())) * tensor.range() *
        SumPlan::kTallyRanges;
    if (!history.is_idle) turn(history, tensor, values);
  }
  state.histories = std::move(histories);
  state.usual_weight = weight / senders;
  state.finished = std::exchange(state.open, std::nullopt);
  return decoded;
}

void SumPlanner::observe(const Tensors& change) {
  State& state = *state_;
  if (!state.finished) throw Error("no round has finished since the last change was observed");
  const Tensors named = checked(change);
  if (hash_layout(named) != state.finished->model)
    throw Error("the change must have the names and shapes of the model, in its order");
  std::vector<History> histories = state.histories;
  for (size_t i = 0; i < histories.size(); ++i) {
    const TensorPlan& tensor = state.finished->tensors[i];
    std::vector<float> values = finite_floats_of(named.items[i]);
    if (tensor.rank > 0) values = tensor.basis.project(values.data(), tensor.lines);
    double energy = 0;
    for (const double value : values) energy += value * value;
    if (state.options.is_private) {
      histories[i].norms.at(tensor.lines.are_columns ? 1 : 0) =
          std::sqrt(energy) * state.usual_weight;
    }
    if (energy > 0 || state.options.is_private) turn(histories[i], tensor, values);
  }
  state.histories = std::move(histories);
  state.finished.reset();
}

}  // namespace shoestring
