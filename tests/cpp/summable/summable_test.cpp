#include "shoestring/summable.h"

#include <gtest/gtest.h>

#include <random>

#include "shoestring/error.h"

namespace shoestring {
namespace {

TEST(Summable, ASumDecodesToWhatTheWordsCarryAndDamageOnlyThrows) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal(0, 0.01F);
  std::vector<float> values(size_t{37} * 53);
  for (float& value : values) value = normal(random);
  const Tensors update{{{.name = "matrix", .shape = {37, 53}, .data = values.data()},
                        {.name = "bn.running_var", .shape = {5}, .data = values.data()},
                        {.name = "empty", .shape = {0, 4}, .data = values.data()}}};
  SumPlanner planner(update, {.max_words = 300});

  for (int round = 0; round < 4; ++round) {
    const Summand summand = make_summand(planner.plan(3, 1 << 22), update, 2);
    ASSERT_LE(summand.words.size(), 300);
    std::vector<uint64_t> sum(summand.words.begin(), summand.words.end());
    for (uint64_t& word : sum) word *= 2;

    std::vector<uint64_t> damaged = sum;
    damaged[random() % damaged.size()] = UINT64_MAX;
    EXPECT_THROW(planner.finish(damaged), CorruptPacket);

    const DecodedSum decoded = planner.finish(sum);
    EXPECT_EQ(decoded.senders, 2);
    const auto* mean = static_cast<const float*>(decoded.mean.items[0].data);
    const auto* unsent = static_cast<const float*>(summand.unsent.items[0].data);
    for (size_t i = 0; i < values.size(); ++i) ASSERT_NEAR(mean[i] + unsent[i], values[i], 1e-6);
    planner.observe(decoded.mean);
  }
}

}  // namespace
}  // namespace shoestring
