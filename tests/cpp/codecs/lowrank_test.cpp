#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "base/hash.h"
#include "codecs/lowrank/bell.h"
#include "codecs/lowrank/factors.h"
#include "codecs/lowrank/levels.h"
#include "samples.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

// A matrix and its leading components.
struct Analysed {
  Analysed(size_t rows, size_t columns, std::vector<float> floats, bool prefers_speed)
      : values(std::move(floats)), tiling(DType::kFloat32, {rows, columns}) {
    const Update update{.values = Values(values.data(), sizeof(float)),
                        .prefers_speed = prefers_speed};
    const float peak = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); }));
    const auto found = find_subspace(update, tiling, peak, 32, 1);
    if (found) subspace = *found;
  }

  // In the subspace's units.
  double energy_left(const Product& product) const {
    double sum = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double found = product.at(i / tiling.columns(), i % tiling.columns()) * product.unit();
      sum += std::pow(std::ldexp(values[i] - found, -subspace.exponent), 2);
    }
    return sum;
  }

  std::vector<float> values;
  Tiling tiling;
  Subspace subspace;
};

TEST(Bells, AreTheFormatsTables) {
  Bytes all;
  for (size_t shape = 0; shape < kBellShapes; ++shape) {
    const Bells& bells = bells_of(shape);
    for (size_t width = 0; width < kBellWidths; ++width) {
      const Frequencies& table = bells.frequencies[width];
      const auto used = std::span(table).first(bells.escapes[width] + 1U);
      EXPECT_EQ(std::accumulate(used.begin(), used.end(), 0), kRansTotal);
      EXPECT_GT(std::ranges::min(used), 0);
      all.resize(all.size() + sizeof(table));
      store(table, &all[all.size() - sizeof(table)]);
    }
  }
  EXPECT_EQ(hash(all), 1074088773753112355U);
}

TEST(Levels, RoundTripAtAnyWidth) {
  Random random(1);
  for (const bool prefers_speed : {false, true}) {
    Factor levels(1200, 7);
    Spread spread{{{0, 9}, Bytes(levels.lines)}, {-100, 0, 18, 30, 45, 70, 128}};
    for (size_t line = 0; line < levels.lines; ++line) {
      spread.lines.of_line[line] = static_cast<uint8_t>(random() % 2);
      for (int16_t& level : std::span(levels[line], levels.rank)) {
        level = static_cast<int16_t>(static_cast<int16_t>(random()) >> (random() % 16));
      }
    }
    RangeEncoder out;
    write_levels(out, spread, levels, prefers_speed);
    const Bytes bytes = out.finish();
    RangeDecoder in(bytes);
    EXPECT_EQ(read_levels(in, levels.lines, levels.rank).values, levels.values);
    in.finish();
  }
}

TEST(Subspace, HoldsTheStrongComponentsAndNoneOfNoise) {
  Random random(2);
  for (const bool prefers_speed : {false, true}) {
    const Analysed low(300, 1100, low_rank_floats(300, 1100, 4, random), prefers_speed);
    const std::vector<double>& strengths = low.subspace.strengths;
    ASSERT_GT(strengths.size(), 4U);
    EXPECT_GT(std::inner_product(strengths.begin(), strengths.begin() + 4, strengths.begin(), 0.0),
              0.999 * low.subspace.energy);
    EXPECT_THAT(
        Analysed(300, 1100, normal_floats(330'000, random), prefers_speed).subspace.strengths,
        testing::IsEmpty());
  }
}

TEST(Factors, DecodeToTheEncodersProductAndLeaveWhatItSays) {
  Random random(3);
  for (const auto& [rows, columns] : {std::pair<size_t, size_t>(70, 3000), {900, 65}}) {
    const Analysed matrix(rows, columns, low_rank_floats(rows, columns, 5, random), true);
    for (const double step : {3.0, 0.1, 0.001}) {
      const CodedFactors coded = encode_factors(matrix.subspace, 5, step, true);
      const double left = matrix.energy_left(*coded.product);
      EXPECT_NEAR(coded.energy_left, left, left / 10);
      EXPECT_EQ(matrix.energy_left(*decode_factors(coded.bytes, matrix.tiling)), left);
    }
  }
}

TEST(Factors, DamageDoesNoWorseThanThrow) {
  Random random(4);
  const Analysed matrix(40, 70, low_rank_floats(40, 70, 3, random), false);
  const Bytes good = encode_factors(matrix.subspace, 3, 0.1, false).bytes;
  int refused = 0;
  for (size_t trial = 0; trial < 20 * good.size(); ++trial) {
    Bytes bad = good;
    bad[trial / 20] = static_cast<uint8_t>(random());
    try {
      decode_factors(bad, matrix.tiling);
    } catch (const CorruptPacket&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(LowRank, DecodesToTheSameBitsOnEveryTarget) {
  Random random(5);
  const Tensors base{{tensor_of("w", {50, 2100}, normal_floats(105'000, random, 0.01F))}};
  const Tensors tensors{{tensor_of("w", {50, 2100}, low_rank_floats(50, 2100, 5, random))}};
  for (const double ratio : {10, 30, 100}) {
    const Bytes packet = pack(tensors, &base, {.ratio = ratio});
    ASSERT_EQ(inspect(packet, &base).entries[0].codec, "lowrank");
    const Bytes expected = bytes_of(unpack(packet, &base).items[0]);
    on_every_target([&] { EXPECT_EQ(bytes_of(unpack(packet, &base).items[0]), expected); });
  }
}

}  // namespace
}  // namespace shoestring
