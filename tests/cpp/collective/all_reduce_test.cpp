// AllReduce, with a thread for each rank.
#include <gmock/gmock.h>

#include <barrier>
#include <cmath>
#include <numeric>
#include <thread>

#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

using testing::Each;
using testing::HasSubstr;

struct Rank {
  std::vector<float> values{};
  std::vector<float> mean{};
  Bytes outgoing{};
  std::vector<uint64_t> sent{};
  std::string outcome{};
};

// Averages one bucket. `meddle` sees what each rank receives.
void average(std::vector<Rank>& ranks, const std::vector<Shape>& shapes, AllReduceOptions options,
             const std::function<void(size_t rank, Bytes& incoming)>& meddle = {}) {
  options.ranks = ranks.size();
  std::barrier barrier(std::ssize(ranks));
  const auto work = [&](size_t rank, AllReduceOptions own) {
    Rank& self = ranks[rank];
    const auto exchange = [&](ByteSpan outgoing, std::span<const uint64_t> sent, auto) {
      self.outgoing.assign(outgoing.begin(), outgoing.end());
      self.sent.assign(sent.begin(), sent.end());
      barrier.arrive_and_wait();
      Bytes incoming;
      for (const Rank& other : ranks) {
        const auto before = std::span(other.sent).first(rank);
        const ByteSpan piece =
            ByteSpan(other.outgoing)
                .subspan(std::reduce(before.begin(), before.end()), other.sent[rank]);
        incoming.insert(incoming.end(), piece.begin(), piece.end());
      }
      barrier.arrive_and_wait();
      if (meddle) meddle(rank, incoming);
      return incoming;
    };
    own.rank = rank;
    const std::vector<float> residual(self.values.size());
    self.mean.resize(self.values.size());
    try {
      AllReduce(shapes, own).average(0, self.values, residual, self.mean, exchange);
      self.outcome = "finite";
    } catch (const NonFinite&) {
      self.outcome = "overflow";
    } catch (const Error& error) {
      self.outcome = error.what();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) threads.emplace_back(work, rank, options);
}

std::vector<Rank> ranks_of(size_t count, size_t values, Random& random) {
  std::vector<Rank> ranks(count);
  for (Rank& rank : ranks) rank.values = normal_floats(values, random);
  return ranks;
}

TEST(AllReduce, LosesNothingAtAnyShapeAndBudget) {
  Random random(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<Shape> shapes(1 + (random() % 5));
    size_t count = 0;
    for (Shape& shape : shapes) {
      shape.resize(random() % 4);
      for (uint64_t& length : shape) length = random() % 4 == 0 ? random() % 3 : random() % 30;
      count += Tensor{.shape = shape}.size();
    }
    std::vector<Rank> ranks = ranks_of(1 + (random() % 6), count, random);
    const std::vector<Rank> given = ranks;
    AllReduceOptions options{.ranks = ranks.size(), .route = static_cast<Route>(trial % 3)};
    try {
      const AllReduce plan(shapes, options);
    } catch (const BudgetTooSmall& error) {
      options.max_bytes = error.minimum() + (trial % 2 == 0 ? 0 : count);
    }

    average(ranks, shapes, options);
    for (const Rank& rank : ranks) {
      ASSERT_EQ(rank.outcome, "finite");
      ASSERT_EQ(rank.mean, ranks[0].mean);
    }
    for (size_t i = 0; i < count; ++i) {
      double lost = 0;
      for (size_t rank = 0; rank < ranks.size(); ++rank) {
        lost += given[rank].values[i] - ranks[rank].values[i] - ranks[rank].mean[i];
      }
      ASSERT_NEAR(lost, 0, 1e-5);
    }
  }
}

TEST(AllReduce, ASumThatOverflowsOnOneOwnerReachesAll) {
  Random random(2);
  std::vector<Rank> ranks = ranks_of(3, 900, random);
  for (Rank& rank : ranks) rank.values[5] = 3e38F;
  average(ranks, {{30, 30}}, {.max_bytes = 2000, .route = Route::kSharded});
  EXPECT_THAT(ranks, Each(testing::Field(&Rank::outcome, "overflow")));
}

TEST(AllReduce, OneOwnersFailureReachesAll) {
  Random random(3);
  std::vector<Rank> ranks = ranks_of(3, 900, random);
  bool is_first_leg = true;
  average(ranks, {{30, 30}}, {.max_bytes = 2000, .route = Route::kSharded},
          [&](size_t rank, Bytes& incoming) {
            if (rank == 1 && std::exchange(is_first_leg, false)) incoming[40] ^= 1;
          });
  EXPECT_THAT(ranks, Each(testing::Field(&Rank::outcome, HasSubstr("rank 1 has failed"))));
}

TEST(AllReduce, BucketsHoldNeighboursAndASmallRemainderJoinsTheLast) {
  const AllReduce plan({{60}, {60}, {200}, {100}, {10}}, {.max_bytes = 999, .bucket_values = 100});
  EXPECT_THAT(plan.bucket_lengths(), testing::ElementsAre(2, 1, 2));
}

}  // namespace
}  // namespace shoestring
