// Sync, with a thread for each rank.
#include <gmock/gmock.h>

#include <barrier>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "collective/gauge.h"
#include "collective/packed_weights.h"
#include "collective/parts.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Gt;
using testing::Lt;
using testing::Pointwise;

constexpr uint64_t kRows = 150;
constexpr uint64_t kColumns = 200;
constexpr uint64_t kValues = kRows * kColumns;

std::vector<float> noise(size_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

class Network {
 public:
  explicit Network(size_t ranks) : barrier_(static_cast<ptrdiff_t>(ranks)), boxes_(ranks) {}

  AllToAll transport(size_t rank) {
    return [this, rank](ByteSpan outgoing, std::span<const uint64_t> sent, auto) {
      boxes_[rank].clear();
      for (const uint64_t size : sent) {
        boxes_[rank].push_back(outgoing.first(size));
        outgoing = outgoing.subspan(size);
      }
      barrier_.arrive_and_wait();
      Bytes incoming;
      for (const auto& box : boxes_)
        incoming.insert(incoming.end(), box[rank].begin(), box[rank].end());
      barrier_.arrive_and_wait();
      return incoming;
    };
  }

 private:
  std::barrier<> barrier_;
  std::vector<std::vector<ByteSpan>> boxes_;
};

// Descends on half the squared distance to a goal, with noisy gradients.
struct Rank {
  Rank(size_t rank, size_t ranks, double budget)
      : sync({{"w", DType::kFloat32, {kRows, kColumns}}}, {rank, ranks}),
        seed(static_cast<uint32_t>(1000 * rank)) {
    sync.set_budget(budget);
    sync.share(0, pointers());
  }

  std::vector<void*> pointers() {
    std::vector<void*> all;
    for (const Slab& slab : sync.slabs(0)) all.push_back(&weights[slab.first]);
    return all;
  }

  void step(const std::vector<float>& goal, const AllToAll& transport) {
    const std::vector<float> errors = noise(kValues, ++seed);
    for (size_t i = 0; i < kValues; ++i)
      weights[i] += 0.03F * (goal[i] - weights[i] + (0.1F * errors[i]));
    sync.count_step();
    while (sync.is_landing_due()) sync.land(pointers());
    while (sync.turns_due() > 0) sync.begin(pointers())->exchange(transport);
  }

  void finish(const AllToAll& transport) {
    while (!sync.meetings().empty()) sync.land(pointers());
    while (!sync.is_finished()) {
      sync.begin_closing(pointers())->exchange(transport);
      sync.land(pointers());
    }
    sync.rejoin(0, pointers());
  }

  Sync sync;
  uint32_t seed;
  std::vector<float> weights = std::vector<float>(kValues);
};

class SyncThreads : public testing::TestWithParam<size_t> {};

TEST_P(SyncThreads, RanksLearnWithinTheBudgetAndEndAlike) {
  constexpr size_t kSteps = 150;
  constexpr double kBudget = 1500;
  std::vector<float> goal = noise(kValues, 1);
  for (float& value : goal) value = value * value * value;
  std::vector<Rank> ranks;
  ranks.reserve(GetParam());
  for (size_t rank = 0; rank < GetParam(); ++rank) ranks.emplace_back(rank, GetParam(), kBudget);
  Network network(ranks.size());
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      threads.emplace_back([&, rank] {
        const AllToAll transport = network.transport(rank);
        for (size_t step = 0; step < kSteps + rank; ++step) ranks[rank].step(goal, transport);
        ranks[rank].finish(transport);
      });
    }
  }
  for (const Rank& rank : ranks) {
    EXPECT_EQ(rank.weights, ranks[0].weights);
    EXPECT_LE(rank.sync.bytes_sent(), kBudget * static_cast<double>(kSteps + ranks.size()));
    const Progress progress = rank.sync.progress();
    EXPECT_LT(progress.error, 1);
    EXPECT_THAT(progress.lag * rank.sync.period(), AllOf(Gt(0.5), Lt(100)));  // in steps
  }
  const double before = energy_of(goal);
  std::ranges::transform(goal, ranks[0].weights, goal.begin(), std::minus());
  EXPECT_LT(energy_of(goal), 0.1 * before);
}

INSTANTIATE_TEST_SUITE_P(GatheredAndSharded, SyncThreads, testing::Values(2, 3, 6));

TEST(Sync, RefusesCallsOutOfOrderAndCutStates) {
  Rank rank(0, 2, 1000);
  EXPECT_THROW(rank.sync.land(rank.pointers()), Error);
  EXPECT_THROW(rank.sync.begin({}), Error);
  rank.sync.begin(rank.pointers());
  EXPECT_THROW(rank.sync.begin(rank.pointers()), Error);
  EXPECT_THROW(rank.sync.set_budget(10), Error);
  const Bytes saved = rank.sync.save();
  EXPECT_THROW(rank.sync.load(ByteSpan(saved).first(saved.size() / 2)), CorruptPacket);
  rank.sync.load(saved);
  EXPECT_EQ(rank.sync.meetings().size(), 1);
  EXPECT_EQ(rank.sync.save(), saved);
  EXPECT_THROW(rank.sync.land(rank.pointers()), Error);  // It has not been exchanged.
}

TEST(SyncPlan, CoversEachValueOnceAndKeepsEveryRankWithinTheBudget) {
  const std::vector<Tensor> layout = {
      {.shape = {50257, 96}}, {.shape = {96}},          {.shape = {}},
      {.shape = {0, 4}},      {.shape = {64, 3, 3, 3}}, {.shape = {3, 1000003}}};
  for (const size_t ranks : {2, 4, 5, 64}) {
    for (const double budget : {1e3, 1e5, 1e8}) {
      const SyncPlan plan = plan_sync(layout, {}, ranks, budget);
      std::vector<uint64_t> counts(layout.size());
      double cost = 0;
      for (const Part& part : plan.parts) {
        for (const Slab& slab : part.slabs) counts[slab.tensor] += slab.count;
        for (size_t rank = 0; rank < ranks; ++rank)
          EXPECT_LE(part.bucket.bytes_sent(rank, ranks), part.cost);
        cost += part.cost;
      }
      for (size_t i = 0; i < layout.size(); ++i) EXPECT_EQ(counts[i], layout[i].size());
      EXPECT_NEAR(cost / plan.rule.period / budget, 1, 0.2);
    }
  }
}

TEST(SyncPlan, KeepsCohortsApartAndATinyOneCostsLittle) {
  const std::vector<Tensor> layout = {
      {.shape = {4000, 1000}}, {.shape = {64}}, {.shape = {900, 900}}};
  const std::vector<size_t> cohorts = {0, 1, 0};
  const SyncPlan plan = plan_sync(layout, cohorts, 2, 2e4);
  double cost = 0;
  for (const Part& part : plan.parts) {
    for (const Slab& slab : part.slabs)
      EXPECT_EQ(cohorts[slab.tensor], cohorts[part.slabs[0].tensor]);
    cost += part.cost;
  }
  EXPECT_EQ(plan.rule.period, plan_sync(layout, {}, 2, 2e4).rule.period);
  EXPECT_NEAR(cost / plan.rule.period / 2e4, 1, 0.02);
}

TEST(Voices, LeaveOutOnlyWhatIsSuddenAndFarLargerOrNotFinite) {
  const auto heard = [](const std::vector<Report>& reports) {
    std::vector<bool> all;
    for (const Voice& voice : voices_for(reports)) all.push_back(voice.is_heard);
    return all;
  };
  EXPECT_THAT(heard({{1, 1, false}, {1, 1000, true}}), ElementsAre(true, false));
  EXPECT_THAT(heard({{1, 1, false}, {1, 1000, false}}), ElementsAre(true, true));
  EXPECT_THAT(heard({{1, 900, true}, {1, 1000, true}}), ElementsAre(true, true));
  EXPECT_THAT(heard({{1, 0, false}, {1, 1000, true}}), ElementsAre(true, true));
  EXPECT_THAT(heard({{1, NAN, false}, {1, 1, true}}), ElementsAre(false, true));
}

// Many ranks have small messages and so meet seldom. The gain of a short period would diverge.
TEST(SyncPlan, LowersTheGainAsThePeriodGrows) {
  const std::vector<Tensor> layout = {{.shape = {1000, 450}}};
  const OuterRule few = plan_sync(layout, {}, 2, 1800).rule;
  const OuterRule many = plan_sync(layout, {}, 64, 1800).rule;
  EXPECT_GT(many.period, 10 * few.period);
  EXPECT_GT(few.gain, 2);
  EXPECT_LT(many.gain, 2);
}

TEST(PackedWeights, KeepsTheSharedWeightsAsFineAsFloat32AndRoundsThemOnce) {
  for (const float scale : {1e-25F, 1.0F, 1e25F}) {
    std::vector<float> given = noise(1000, 2);
    for (float& value : given) value *= scale;
    std::vector<float> once(given.size());
    std::vector<float> twice(given.size());
    PackedWeights packed(DType::kFloat32, given.size());
    ASSERT_TRUE(packed.share(0, given.size(), given.data()));
    packed.drop_update(0, given.size(), once.data());
    EXPECT_THAT(once, Pointwise(FloatNear(scale * 0x1p-21F), given));

    // The residual is each rank's own, and must leave no trace in them.
    twice = noise(given.size(), 3);
    packed.collect(0, given.size(), twice.data(), 1, 64);
    packed.collect(0, given.size(), twice.data(), 1, 0);
    EXPECT_EQ(twice, once);
  }
}

TEST(PackedWeights, AnUpdateJoinsTheResidualAndItsLeadStays) {
  const std::vector<float> update = noise(300, 4);
  std::vector<float> weights(update.size());
  PackedWeights packed(DType::kFloat32, weights.size());
  ASSERT_TRUE(packed.share(0, weights.size(), weights.data()));
  weights = update;
  EXPECT_NEAR(packed.collect(0, weights.size(), weights.data(), 1, 64), energy_of(update), 1e-3);
  std::vector<float> residual(update.size());
  packed.read_residual(0, residual);
  EXPECT_THAT(residual, Pointwise(FloatNear(0x1p-5F), update));
  for (size_t i = 0; i < weights.size(); ++i) EXPECT_EQ(weights[i], residual[i] / 2);

  weights[299] = NAN;
  EXPECT_TRUE(std::isnan(packed.collect(0, weights.size(), weights.data(), 0, 64)));
  EXPECT_THAT(weights, Each(0));
}

}  // namespace
}  // namespace shoestring
