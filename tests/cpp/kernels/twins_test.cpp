// Every vector kernel gives the bits of its scalar twin, on every target that this CPU can run.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/dtype.h"
#include "kernels/byte_codes.h"
#include "kernels/convert.h"
#include "kernels/difference.h"
#include "kernels/members.h"
#include "kernels/min_plus.h"
#include "kernels/pairs.h"
#include "kernels/product.h"
#include "kernels/quantize.h"
#include "kernels/rans.h"
#include "kernels/select.h"
#include "kernels/statistics.h"
#include "kernels/tokens.h"
#include "samples.h"

namespace shoestring {
namespace {

// Around the widths of vectors and of rANS rounds.
constexpr std::array<size_t, 9> kCounts = {0, 1, 7, 8, 9, 33, 64, 191, 2048};

constexpr std::array kNarrowTypes = {DType::kFloat16,        DType::kBFloat16,
                                     DType::kFloat8E4M3FN,   DType::kFloat8E5M2,
                                     DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2FNUZ};

std::vector<uint32_t> bits_of(const std::vector<float>& floats) {
  std::vector<uint32_t> bits(floats.size());
  std::ranges::transform(floats, bits.begin(), std::bit_cast<uint32_t, float>);
  return bits;
}

// Values of every scale, with zeros of both signs, denormals and the extremes among them.
std::vector<float> awkward_floats(size_t count, Random& random) {
  constexpr std::array kSpecial = {0.0F, -0.0F, FLT_TRUE_MIN, -FLT_MIN, FLT_MAX, -FLT_MAX};
  std::vector<float> floats = normal_floats(count, random);
  for (float& value : floats) {
    if (random() % 8 == 0) value = std::ldexp(value, static_cast<int>(random() % 60) - 30);
    if (random() % 16 == 0) value = kSpecial.at(random() % kSpecial.size());
  }
  return floats;
}

Bytes every_code(DType dtype) {
  const size_t size = size_of(dtype);
  Bytes codes(size << (8 * size));
  for (size_t code = 0; code < codes.size() / size; ++code)
    store_word(code, codes.data(), size, code);
  return codes;
}

TEST(Twins, Pairs) {
  on_every_target([] {
    Random random(5);
    for (const size_t count : kCounts) {
      const std::vector<float> fine = awkward_floats(count, random);
      const std::vector<float> coarse = awkward_floats(count, random);
      EXPECT_EQ(peak_exponent(fine.data(), count), scalar::peak_exponent(fine.data(), count));

      std::vector<int32_t> words(count);
      std::vector<int32_t> wanted_words(count);
      write_pairs(fine.data(), coarse.data(), {0x1p21F, 32}, count, words.data());
      scalar::write_pairs(fine.data(), coarse.data(), {0x1p21F, 32}, count, wanted_words.data());
      EXPECT_EQ(words, wanted_words);

      std::vector<float> mixed(count);
      std::vector<float> wanted(count);
      mix_pairs(words.data(), {0x1p-21F, 0.01F}, count, mixed.data());
      scalar::mix_pairs(words.data(), {0x1p-21F, 0.01F}, count, wanted.data());
      EXPECT_EQ(bits_of(mixed), bits_of(wanted));
    }
  });
}

TEST(Twins, TakeBandsOfEveryCode) {
  for (const DType dtype : kNarrowTypes) {
    const Bytes codes = every_code(dtype);
    const size_t size = size_of(dtype);
    Bytes expected(codes.size() / size);
    for (size_t code = 0; code < expected.size(); ++code) {
      const size_t field = code % (expected.size() / 2) >> traits(dtype).format.mantissa_bits;
      expected[code] = static_cast<uint8_t>(std::clamp<size_t>(field, 3, 12) - 3);
    }
    on_every_target([&] {
      Bytes bands(expected.size());
      take_bands(dtype, codes.data(), bands.size(), 3, 9, bands.data());
      EXPECT_EQ(bands, expected);
    });
  }
}

TEST(Twins, RankAndPlaceMembers) {
  constexpr std::array<uint8_t, 3> kSought = {0, 6, 15};
  Random random(1);
  for (const size_t count : {size_t{1}, size_t{64}, size_t{1000}, BandChunk::kMost}) {
    Bytes bands(round_up(count, BandChunk::kGroup));
    std::array<std::vector<uint32_t>, 16> places;
    std::vector<uint32_t> all_places;
    for (uint32_t i = 0; i < count; ++i) {
      bands[i] = i / 200 % 3 == 0 ? 6 : static_cast<uint8_t>(random() % 16);
      if (std::ranges::count(kSought, bands[i]) == 0 || random() % 2 == 0) continue;
      places[bands[i]].push_back(all_places.emplace_back(500 + i));
    }
    for (auto& own : places) own.push_back(UINT32_MAX);  // beyond the chunk, as a rank too
    const BandChunk chunk{bands, 500, static_cast<uint32_t>(500 + count)};
    const auto converted = [&](auto numbers, const auto& convert) {
      std::vector<Members> all;
      all.reserve(kSought.size());
      for (const uint8_t band : kSought) all.push_back({band, numbers[band], 70});
      convert(all);
      for (const Members& members : all) {
        EXPECT_EQ(members.pending.size(), 1);
        EXPECT_EQ(members.seen, 70 + std::count(&bands[0], &bands[0] + count, members.band));
      }
      return numbers;
    };
    const auto ranks = converted(places, [&](auto& all) { scalar::rank_members(chunk, all); });
    const auto placed = [&](auto place) {
      std::vector<uint32_t> found(count + kListSlack);
      converted(ranks, [&](auto& all) { found.resize(place(chunk, all, found.data())); });
      return found;
    };
    EXPECT_EQ(placed(scalar::place_members), all_places);
    on_every_target([&] {
      EXPECT_EQ(converted(places, [&](auto& all) { rank_members(chunk, all); }), ranks);
      EXPECT_EQ(placed(place_members), all_places);
    });
  }
}

TEST(Twins, FindAndFlagChangedWords) {
  Random random(1);
  for (const size_t size : {1U, 2U, 4U, 8U}) {
    for (const size_t count : kCounts) {
      const Bytes base(count * size, 7);
      Bytes words = base;
      for (size_t i = 0; i < count / 3; ++i) ++words[random() % words.size()];
      const auto found = [&](auto find) {
        std::vector<uint32_t> places(count + kListSlack);
        places.resize(find(words.data(), base.data(), size, count, 37, places.data()));
        return places;
      };
      const std::vector<uint32_t> expected = found(scalar::find_changed);
      on_every_target([&] {
        EXPECT_EQ(found(find_changed), expected);
        std::vector<uint64_t> flags((count / 64) + 3);
        flag_changed(words.data(), base.data(), size, count, 37, flags.data());
        std::vector<uint32_t> listed(count + kListSlack);
        listed.resize(list_flags(flags.data(), flags.size(), 0, listed.data()));
        EXPECT_EQ(listed, expected);
        EXPECT_EQ(count_flags(flags.data(), flags.size()), expected.size());
      });
    }
  }
}

TEST(Twins, WidenEveryCode) {
  for (const DType dtype : kNarrowTypes) {
    const Bytes codes = every_code(dtype);
    std::vector<float> expected(codes.size() / size_of(dtype));
    scalar::widen(dtype, codes.data(), expected.size(), expected.data());
    on_every_target([&] {
      std::vector<float> found(expected.size());
      widen(dtype, codes.data(), found.size(), found.data());
      EXPECT_EQ(bits_of(found), bits_of(expected)) << dtype_name(dtype);
    });
  }
}

TEST(Twins, NarrowRoundsToNearestEven) {
  for (const DType dtype : kNarrowTypes) {
    const size_t size = size_of(dtype);
    const Bytes codes = every_code(dtype);
    std::vector<float> values(traits(dtype).format.max_bits + 1);
    scalar::widen(dtype, codes.data(), values.size(), values.data());

    // Each value, and the midpoint to the next with its two neighbours; then all of them negated.
    std::vector<float> floats;
    std::vector<uint64_t> rounded;
    for (size_t code = 0; code + 1 < values.size(); ++code) {
      const float middle = std::midpoint(values[code], values[code + 1]);
      floats.insert(floats.end(), {values[code], std::nextafter(middle, 0.0F), middle,
                                   std::nextafter(middle, FLT_MAX)});
      rounded.insert(rounded.end(), {code, code, code + (code % 2), code + 1});
    }
    for (size_t i = 0, positive = floats.size(); i < positive; ++i) {
      const bool is_signed = rounded[i] != 0 || traits(dtype).format.has_negative_zero;
      floats.push_back(-floats[i]);
      rounded.push_back(rounded[i] | (is_signed ? uint64_t{1} << ((8 * size) - 1) : 0));
    }
    Bytes expected(floats.size() * size);
    for (size_t i = 0; i < floats.size(); ++i) store_word(rounded[i], expected.data(), size, i);

    Bytes found(expected.size());
    scalar::narrow(dtype, floats.data(), floats.size(), found.data());
    EXPECT_EQ(found, expected) << dtype_name(dtype);
    on_every_target([&] {
      std::ranges::fill(found, 0);
      narrow(dtype, floats.data(), floats.size(), found.data());
      EXPECT_EQ(found, expected) << dtype_name(dtype);
    });
  }
}

TEST(Twins, Scan) {
  Random random(1);
  for (const size_t count : kCounts) {
    for (const float planted : {1.0F, -0.0F, -FLT_TRUE_MIN, INFINITY, NAN}) {
      std::vector<float> values = awkward_floats(count, random);
      for (float& value : values) value = std::abs(value);
      if (count > 0) values[random() % count] = planted;
      const std::vector<float> base = awkward_floats(count, random);
      on_every_target([&] {
        EXPECT_EQ(scan(values.data(), base.data(), count),
                  scalar::scan(values.data(), base.data(), count));
        EXPECT_EQ(scan(base.data(), values.data(), count),
                  scalar::scan(base.data(), values.data(), count));
      });
    }
  }
}

TEST(Twins, AddScaled) {
  Random random(2);
  for (const size_t count : kCounts) {
    for (const Range<float> range : {Range{-FLT_MAX, FLT_MAX}, Range{0.0F, 448.0F}}) {
      const std::vector<float> origin = awkward_floats(count, random);
      const std::vector<float> offsets = awkward_floats(count, random);
      std::vector<float> expected(count);
      scalar::add_scaled(origin.data(), offsets.data(), 1.37F, range, count, expected.data());
      on_every_target([&] {
        std::vector<float> found(count);
        add_scaled(origin.data(), offsets.data(), 1.37F, range, count, found.data());
        EXPECT_EQ(bits_of(found), bits_of(expected));
      });
    }
  }
}

// Small whole numbers, whose sums are exact in any order.
std::vector<float> whole_floats(size_t count, Random& random) {
  std::vector<float> floats = normal_floats(count, random, 10);
  for (float& value : floats) value = std::round(value);
  return floats;
}

TEST(Twins, DifferencesAndDots) {
  Random random(6);
  for (const size_t count : kCounts) {
    const std::vector<float> to = whole_floats(count, random);
    const std::vector<float> from = whole_floats(count, random);
    const Differences row{to.data(), from.data(), 2};
    std::vector<float> expected(count);
    scalar::write_differences(row, count, expected.data());
    const float energy = scalar::add_differences(row, count, expected.data());
    on_every_target([&] {
      std::vector<float> found(count);
      write_differences(row, count, found.data());
      EXPECT_EQ(add_differences(row, count, found.data()), energy);
      EXPECT_EQ(found, expected);
      EXPECT_EQ(sum_of_squares(row, count), scalar::sum_of_squares(row, count));
      EXPECT_EQ(dot(to.data(), from.data(), count), scalar::dot(to.data(), from.data(), count));
    });
  }
}

TEST(Twins, FiniteDifferences) {
  Random random(16);
  constexpr std::array kOdd = {0.0F, -0.0F, 1.5F, FLT_MAX, -FLT_MAX, INFINITY, NAN};
  for (const size_t count : kCounts) {
    const auto draw = [&](size_t kinds) {
      std::vector<float> values(count);
      for (float& value : values) value = kOdd[random() % kinds];
      return values;
    };
    const std::vector<float> to = draw(kOdd.size());
    const std::vector<float> from = draw(kOdd.size());
    const std::vector<float> start = draw(kOdd.size() - 2);
    std::vector<float> expected = start;
    scalar::add_finite_differences(to.data(), from.data(), count, expected.data());
    on_every_target([&] {
      std::vector<float> found = start;
      add_finite_differences(to.data(), from.data(), count, found.data());
      EXPECT_TRUE(
          std::ranges::equal(std::as_bytes(std::span(found)), std::as_bytes(std::span(expected))));
    });
  }
}

constexpr std::array<Extent, 5> kExtents = {
    {{1, 2, 16}, {4, 6, 32}, {7, 30, 48}, {11, 96, 112}, {17, 256, 64}}};

TEST(Twins, MultiplyAdd) {
  Random random(7);
  for (const Extent extent : kExtents) {
    const std::vector<float> left = whole_floats(extent.rows * extent.inner, random);
    const std::vector<float> right = whole_floats(extent.inner * extent.columns, random);
    const std::vector<float> start = whole_floats(extent.rows * extent.columns, random);
    for (const Strided view :
         {Strided{left.data(), extent.inner, 1}, {left.data(), 1, extent.rows}}) {
      const auto result_of = [&](const auto& kernel) {
        std::vector<float> out = start;
        kernel(view, {right.data(), extent.columns}, extent, {out.data(), extent.columns});
        return out;
      };
      on_every_target([&] { EXPECT_EQ(result_of(multiply_add), result_of(scalar::multiply_add)); });
    }
  }
}

TEST(Twins, MultiplyWrapsAlike) {
  Random random(8);
  const auto integers = [&](size_t count) {
    std::vector<int16_t> values(count);
    for (int16_t& value : values)
      value = random() % 4 == 0 ? int16_t{INT16_MIN} : static_cast<int16_t>(random());
    return values;
  };
  for (const Extent extent : kExtents) {
    const std::vector<int16_t> left = integers(extent.rows * extent.inner);
    const std::vector<int16_t> panels = integers(extent.inner * extent.columns);
    const auto result_of = [&](const auto& kernel) {
      std::vector<float> out(extent.rows * extent.columns);
      kernel({left.data(), extent.inner}, panels.data(), extent, {out.data(), extent.columns});
      return bits_of(out);
    };
    on_every_target([&] { EXPECT_EQ(result_of(multiply), result_of(scalar::multiply)); });
  }
}

TEST(Twins, QuantizeAndBack) {
  Random random(3);
  for (const size_t count : kCounts) {
    const std::vector<float> to = awkward_floats(count, random);
    const std::vector<float> from = awkward_floats(count, random);
    const Differences row{to.data(), from.data(), 1.7F};
    const auto run = [&](auto quantizer, auto excess_of, auto dequantizer) {
      Bytes tokens(count);
      std::vector<uint32_t> columns(count, 5);
      std::vector<int32_t> large(count);
      std::vector<float> steps(count);
      const Tally tally = quantizer(row, count, {std::bit_cast<int32_t>(0.39F), 300}, tokens.data(),
                                    columns.data(), large.data());
      large.resize(tally.large);
      dequantizer(tokens.data(), count, {-0.125F, 0.0625F}, steps.data());
      return std::tuple(tally, tokens, columns, large, excess_of(row, tokens.data(), count),
                        bits_of(steps));
    };
    const auto expected = run(scalar::quantize, scalar::sum_excess, scalar::dequantize);
    on_every_target([&] { EXPECT_EQ(run(quantize, sum_excess, dequantize), expected); });
  }
}

TEST(Twins, FindAbove) {
  Random random(4);
  for (const size_t count : kCounts) {
    const Bytes bytes = random_bytes(count, random);
    for (const uint8_t floor : Bytes{0, 127, 128, 250, 255}) {
      const auto run = [&](auto find) {
        std::vector<uint32_t> positions(count);
        positions.resize(find(bytes.data(), count, floor, positions.data()));
        return positions;
      };
      on_every_target([&] { EXPECT_EQ(run(find_above), run(scalar::find_above)); });
    }
  }
}

TEST(Twins, TakeTokens) {
  Random random(1);
  std::vector<int32_t> distances = {0, INT32_MIN, INT32_MAX};
  for (int bits = 0; bits < 31; ++bits) {
    const int32_t power = 1 << bits;
    for (const int32_t near : {power - 1, power, power + 1, static_cast<int32_t>(random() % power)})
      distances.insert(distances.end(), {near, -near});
  }
  const auto tokens_by = [&](auto take) {
    std::tuple tokens(Bytes(distances.size()), Bytes(distances.size()),
                      std::vector<uint32_t>(distances.size()));
    auto& [symbols, low_bits, rests] = tokens;
    take(distances.data(), distances.size(), symbols.data(), low_bits.data(), rests.data());
    return tokens;
  };
  on_every_target([&] { EXPECT_EQ(tokens_by(take_tokens), tokens_by(scalar::take_tokens)); });
}

TEST(Twins, Statistics) {
  Random random(9);
  for (const size_t count : kCounts) {
    const std::vector<float> whole = whole_floats(count, random);
    const std::vector<float> values = awkward_floats(count, random);
    const Moments expected = scalar::moments_of(whole.data(), count, 3);
    on_every_target([&] {
      const Moments found = moments_of(whole.data(), count, 3);
      EXPECT_EQ(std::pair(found.sum, found.squares), std::pair(expected.sum, expected.squares));
      for (const float floor : {-HUGE_VALF, 0.0F, FLT_MAX}) {
        EXPECT_EQ(bounds_above(values.data(), count, -1, floor),
                  scalar::bounds_above(values.data(), count, -1, floor));
      }
      std::vector<uint32_t> found_at(count);
      std::vector<uint32_t> expected_at(count);
      found_at.resize(find_at_least(values.data(), count, 0.5F, found_at.data()));
      expected_at.resize(scalar::find_at_least(values.data(), count, 0.5F, expected_at.data()));
      EXPECT_EQ(found_at, expected_at);
    });
  }
}

TEST(Twins, Climb) {
  Random random(10);
  const Ladders<float> ladders{{-3, 42, 0.5F, 0, 126}, {0.1F, 50, 128.5F, 128, 255}, 127};
  Stretches rule{{}, -0.9F, 0.95F};
  rule.stretches.fill({0.01F, 0.5F, 1000, 1});
  rule.stretches.back() = {0.1F, 63.5F, 70, 57};
  for (const size_t count : kCounts) {
    const std::vector<float> values = awkward_floats(count, random);
    Bytes even(count);
    Bytes stretched(count);
    scalar::climb(values.data(), count, ladders, even.data());
    scalar::climb(values.data(), count, 2, rule, stretched.data());
    on_every_target([&] {
      Bytes found(count);
      climb(values.data(), count, ladders, found.data());
      EXPECT_EQ(found, even);
      climb(values.data(), count, 2, rule, found.data());
      EXPECT_EQ(found, stretched);
    });
  }
}

TEST(Twins, Rans) {
  // A certain symbol, a lopsided pair, a flat table and an uneven one.
  std::array<Frequencies, 4> tables{};
  tables[0][7] = kRansTotal;
  tables[1][0] = kRansTotal - 1;
  tables[1][255] = 1;
  tables[2].fill(kRansTotal / 256);
  tables[3] = {3001, 1000, 77, 13, 3, 2};

  Random random(5);
  for (const size_t count : {0U, 1U, 31U, 32U, 33U, 513U, 100'003U}) {
    Bytes contexts(count);
    Bytes symbols(count);
    for (size_t i = 0; i < count; ++i) {
      contexts[i] = static_cast<uint8_t>(random() % 4);
      const std::array<uint64_t, 4> choices = {7, random() % 2 * 255, random(), random() % 6};
      symbols[i] = static_cast<uint8_t>(choices.at(contexts[i]));
    }
    const Bytes stream = scalar::rans_encode(tables, contexts.data(), symbols.data(), count);
    const auto decode = [&](auto decoder) {
      Bytes found(count);
      decoder(tables, contexts.data(), stream, count, found.data());
      return found;
    };
    EXPECT_EQ(decode(scalar::rans_decode), symbols);
    on_every_target([&] {
      EXPECT_EQ(rans_encode(tables, contexts.data(), symbols.data(), count), stream);
      EXPECT_EQ(decode(rans_decode), symbols);
    });
  }
}

TEST(Twins, MinPlus) {
  Random random(6);
  std::vector<Lanes> left(9);
  std::vector<LaneGroup> right(left.size() + 1);
  const auto fill = [&](Lanes& lanes) {
    std::ranges::copy(normal_floats(lanes.size(), random), lanes.begin());
    lanes.at(random() % lanes.size()) = INFINITY;
  };
  std::ranges::for_each(left, fill);
  for (LaneGroup& group : right) std::ranges::for_each(group, fill);
  LaneGroup wanted = right.back();
  scalar::min_plus(left.data(), right.data(), left.size(), wanted);
  on_every_target([&] {
    LaneGroup found = right.back();
    min_plus(left.data(), right.data(), left.size(), found);
    EXPECT_EQ(found, wanted);
  });
}

}  // namespace
}  // namespace shoestring
