// The public C++ API. The Python tests hold its behaviour in depth.
#include <gmock/gmock.h>

#include <cmath>

#include "packet/envelope.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

Tensors make_model(uint64_t seed, size_t rows) {
  Random random(seed);
  return {{tensor_of("wide", {rows, 2100}, update_floats(rows, 2100, random)),
           tensor_of("half", {90, 77}, update_floats(90, 77, random), DType::kFloat16),
           tensor_of("brain", {300, 70}, update_floats(300, 70, random), DType::kBFloat16),
           tensor_of("double", {999}, normal_floats(999, random), DType::kFloat64),
           tensor_of("bn.running_mean", {33}, normal_floats(33, random)),
           tensor_of_bytes("steps", DType::kInt64, {}, random_bytes(8, random))}};
}

void expect_the_same_bits_everywhere(size_t rows, const std::vector<PackOptions>& budgets) {
  const Tensors base = make_model(1, rows);
  const Tensors tensors = make_model(2, rows);
  for (PackOptions options : budgets) {
    const Bytes packet = pack(tensors, &base, options);
    const auto decode = [&](int threads) {
      Aggregator total(&base, Divisor::kAll, {.threads = threads});
      total.add(packet, 3);
      return std::pair(fingerprint(unpack(packet, &base, {.threads = threads})),
                       fingerprint(total.finish()));
    };
    const auto expected = decode(1);
    options.threads = 3;
    on_every_target([&] {
      EXPECT_TRUE(pack(tensors, &base, options) == packet);
      EXPECT_EQ(decode(3), expected);
    });
  }
}

TEST(Rounds, SmallModelsGiveTheSameBitsOnEveryTargetAndThreadCount) {
  expect_the_same_bits_everywhere(100,
                                  {{}, {.ratio = 2}, {.ratio = 30}, {.ratio = 500}, {.snr = 12}});
}

TEST(Rounds, LargeModelsGiveTheSameBitsOnEveryTargetAndThreadCount) {
  expect_the_same_bits_everywhere(1100, {{.ratio = 20}, {.ratio = 300}});
}

TEST(Rounds, ARoundFromSenderToAggregator) {
  const Tensors base{{tensor_of("w", {2}, {1, 2})}};
  Sender sender;
  const Bytes first = sender.pack({{tensor_of("w", {2}, {5, 2})}}, &base, {{"loss", 0.25}});
  const Bytes second = Sender::load(sender.save()).pack({{tensor_of("w", {2}, {1, 6})}}, &base);

  const PacketInfo info = inspect(first, &base);
  EXPECT_EQ(info.base_fingerprint, fingerprint(base));
  EXPECT_EQ(info.extras, Extras({{"loss", 0.25}}));
  EXPECT_EQ(info.entries.at(0).name, "w");

  Aggregator total(&base);
  total.add(first, 3);
  total.add(second, 1);
  EXPECT_THAT(doubles_of(total.finish().items.at(0)), testing::ElementsAre(4, 3));
}

TEST(Rounds, ABaseServesAsItsTensorsDidWhenItWasMade) {
  const Tensors model = make_model(1, 20);
  const Tensors old = make_model(2, 20);
  const Base base(old);
  const Bytes packet = pack(model, &old, {.ratio = 10});
  const uint64_t received = fingerprint(unpack(packet, &old));
  EXPECT_EQ(base.fingerprint(), fingerprint(old));
  shoestring::apply(packet, old);

  EXPECT_EQ(pack(model, base, {.ratio = 10}), packet);
  EXPECT_EQ(Sender({.ratio = 10}).pack(model, base), packet);
  EXPECT_EQ(fingerprint(unpack(packet, base)), received);
}

TEST(Rounds, AFailedAllocationLeavesTheSenderAsItWas) {
  Sender sender({.ratio = 50});
  sender.pack(make_model(1, 10));
  const Bytes before = sender.save();
  const auto refuse = [](size_t /*nbytes*/) -> std::span<uint8_t> { throw std::bad_alloc(); };
  EXPECT_THROW(sender.pack_into(refuse, make_model(2, 10)), std::bad_alloc);
  EXPECT_EQ(sender.save(), before);
}

TEST(Rounds, NoChangeOfOneByteInASavedSenderDoesWorseThanThrow) {
  Random random(3);
  const auto model = [&] {
    return Tensors{{tensor_of("w", {40}, normal_floats(40, random), DType::kBFloat16)}};
  };
  const Tensors base = model();
  Sender sender({.max_bytes = 50, .roles = std::map<std::string, Role>{{"w", Role::kGradient}}});
  const Bytes packet = sender.pack(model(), &base);
  const Bytes good = sender.save();
  int refused = 0;
  for (size_t trial = 0; trial < 20 * good.size(); ++trial) {
    Bytes bad = good;
    bad[trial / 20] = static_cast<uint8_t>(random());
    seal(bad);
    try {
      Sender loaded = Sender::load(bad);
      loaded.reclaim(packet);
      loaded.pack(base, &base);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace shoestring
