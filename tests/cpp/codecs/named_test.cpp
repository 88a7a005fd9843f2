#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "codecs/named/blockwise8.h"
#include "kernels/buckets.h"
#include "kernels/sort.h"
#include "packet/envelope.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

// Calls `use` with many copies of `good` that each have one byte changed. Returns how many it
// refused.
template <class Use>
int count_refusals(const Bytes& good, bool is_sealed, Random& random, const Use& use) {
  int refused = 0;
  for (size_t trial = 0; trial < 8 * std::min<size_t>(good.size(), 200); ++trial) {
    Bytes bad = good;
    bad[trial % 2 == 0 ? trial / 8 : random() % bad.size()] = static_cast<uint8_t>(random());
    if (is_sealed) seal(bad);
    try {
      use(bad);
    } catch (const Error&) {
      ++refused;
    }
  }
  return refused;
}

TEST(Golomb, RoundTripsAnyGapsWithAnyShift) {
  const Positions positions = {0, 1, 5, 300, 301, uint64_t{1} << 20, (uint64_t{1} << 20) + 57};
  for (int shift = 0; shift <= GolombCode::kMaxShift; ++shift) {
    for (const bool counts_skipped : {false, true}) {
      const GolombCode code{shift, counts_skipped};
      const Bytes stream = code.write(positions);
      EXPECT_EQ(code.read(stream, positions.size(), positions.back() + 1), positions);
      EXPECT_THROW(code.read(stream, positions.size(), positions.back()), CorruptPacket);
      EXPECT_LE(GolombCode::fitted(positions).bits(positions), code.bits(positions));
    }
  }
}

TEST(Buckets, CountTheBordersBelowWithOrWithoutTheirTable) {
  Random random(1);
  std::vector<float> borders = normal_floats(200, random);
  borders.insert(borders.end(), {-0.0F, 0.0F, 1.0F, 1.0F, 1.0001F, 1.0002F});
  std::vector<float> values = normal_floats(5000, random);
  values.insert(values.end(), borders.begin(), borders.end());
  sort_floats(borders);
  sort_floats(values);
  EXPECT_TRUE(std::ranges::is_sorted(values));
  for (const size_t uses : {size_t{1}, SIZE_MAX}) {
    Bytes codes(values.size());
    Buckets(borders, uses).sort(values.data(), values.size(), codes.data());
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(codes[i], std::ranges::lower_bound(borders, values[i]) - borders.begin());
    }
  }
}

TEST(Blockwise8, PicksTheNearestEntry) {
  Random random(2);
  std::vector<float> values = {1};
  while (values.size() < kBlockwiseLength) {
    const float magnitude =
        std::pow(10.0F, -std::pow(std::generate_canonical<float, 24>(random), 3.0F) * 8);
    values.push_back(random() % 2 == 0 ? magnitude : -magnitude);
  }
  const Bytes packet =
      pack({{tensor_of("", {values.size()}, values)}}, nullptr, {.policy = "blockwise8"});
  const std::vector<double> found = doubles_of(unpack(packet).items[0]);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto distance = [&](double entry) { return std::abs(entry - values[i]); };
    ASSERT_LE(distance(found[i]),
              distance(std::ranges::min(dynamic_codebook(), {}, distance)) * 1.001)
        << values[i];
  }
}

TEST(EveryNamedCodec, DecodesAlikeOnEveryTargetAndSurvivesDamage) {
  Random random(3);
  const Tensors base{{tensor_of("a", {20, 30}, normal_floats(600, random)),
                      tensor_of("b", {20, 30}, normal_floats(600, random)),
                      tensor_of("c", {600}, normal_floats(600, random)),
                      tensor_of("s", {9}, normal_floats(9, random))}};
  Tensors tensors = base;
  for (Tensor& tensor : tensors.items)
    tensor = tensor_of(tensor.name, tensor.shape, normal_floats(tensor.size(), random));
  tensors.items[3].positions = std::make_shared<const Positions>(Positions{2, 7});

  for (const std::string_view name : codec_names()) {
    const std::string codec(name);
    const Policy policy = ByName({{"a", "like(b)+" + codec}, {"b", "topk(0.1)+" + codec}}, name);
    for (const Tensors* against : {&base, static_cast<const Tensors*>(nullptr)}) {
      const Bytes good = pack(tensors, against, {.policy = policy});
      const Bytes expected = bytes_of(unpack(good, against).items[2]);
      on_every_target([&] { EXPECT_EQ(bytes_of(unpack(good, against).items[2]), expected); });
      const auto receive = [&](const Bytes& bad) {
        unpack(bad, against, {.max_decoded_bytes = 1 << 20});
        Aggregator(against, Divisor::kElement, {.max_decoded_bytes = 1 << 20}).add(bad);
      };
      EXPECT_GT(count_refusals(good, true, random, receive), 50) << name;
    }
  }
}

TEST(Interop, ADamagedMessageDoesNoWorseThanThrow) {
  Random random(4);
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kFloat64}) {
    const Tensor tensor = tensor_of("", {3, 5}, normal_floats(15, random), dtype);
    for (const char* codec : {"raw", "fp16", "meanstd16", "uniform8", "quantile8", "blockwise8"}) {
      EXPECT_GT(count_refusals(to_hivemind(tensor, codec), false, random, from_hivemind), 5)
          << codec;
    }
  }
}

TEST(Policy, ADamagedSavedOneDoesNoWorseThanThrow) {
  Random random(5);
  const Policy inner = ByPosition({"topk(0.1)+exp8", Indices({1, 5})}, "auto");
  const Sender sender(
      {.policy = ByRole({{Role::kBuffer, "raw"}}, BySize(9, "fp16", ByName({{"*", inner}})))});
  EXPECT_EQ(Sender::load(sender.save()).save(), sender.save());
  EXPECT_GT(
      count_refusals(sender.save(), true, random, [](const Bytes& bad) { Sender::load(bad); }),
      100);
}

}  // namespace
}  // namespace shoestring
