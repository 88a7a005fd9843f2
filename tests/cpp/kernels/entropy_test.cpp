#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "kernels/prefix_code.h"
#include "kernels/range_coder.h"
#include "kernels/rice_code.h"
#include "kernels/symbols.h"
#include "samples.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

TEST(RangeCoder, RoundTripsNumbersRawBitsAndSections) {
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<uint64_t> numbers(random() % 40);
    for (uint64_t& number : numbers) number = random() >> (1 + (random() % 63));
    const Bytes section = random_bytes(random() % 3, random);

    RangeEncoder out;
    NumberModel writing;
    out.section(section);
    for (const uint64_t number : numbers) {
      out.number(writing, number);
      out.raw(number, 37);
    }
    const Bytes stream = out.finish();

    RangeDecoder in(stream);
    NumberModel reading;
    EXPECT_TRUE(std::ranges::equal(in.section(), section));
    for (const uint64_t number : numbers) {
      ASSERT_EQ(in.number(reading), number);
      ASSERT_EQ(in.raw(37), number % (uint64_t{1} << 37));
    }
    in.finish();
  }
}

TEST(RangeCoder, ComesCloseToTheEntropy) {
  Random random(2);
  RangeEncoder out;
  BitModel model;
  for (int i = 0; i < 80'000; ++i) out.bit(model, random() % 10 == 0);
  const double ideal = -10'000 * ((0.1 * std::log2(0.1)) + (0.9 * std::log2(0.9)));
  EXPECT_NEAR(static_cast<double>(out.finish().size()), ideal, 0.02 * ideal);
}

TEST(RangeCoder, RefusesBytesLeftOver) {
  RangeEncoder out;
  out.raw(5, 3);
  Bytes stream = out.finish();
  stream.push_back(0);
  RangeDecoder in(stream);
  EXPECT_EQ(in.raw(3), 5);
  EXPECT_THROW(in.finish(), CorruptPacket);
}

TEST(RiceCode, RoundTripsAnyMixOfScales) {
  Random random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<uint32_t> numbers(random() % 200);
    const uint64_t scale = uint64_t{1} << (random() % 25);
    for (uint32_t& number : numbers) {
      number = static_cast<uint32_t>(random() % (random() % 50 == 0 ? 1U << 24 : scale));
    }
    RangeEncoder out;
    write_rice_code(out, numbers);
    const Bytes stream = out.finish();
    RangeDecoder in(stream);
    const Buffer<uint32_t> found = read_rice_code(in, numbers.size());
    EXPECT_TRUE(std::ranges::equal(std::span(found.get(), numbers.size()), numbers));
    in.finish();
  }
}

TEST(PrefixCode, RoundTripsHoweverLopsidedTheCounts) {
  Random random(4);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<uint32_t> counts(2 + (random() % 15));
    for (uint32_t& count : counts)
      count = static_cast<uint32_t>(1 + (random() >> (50 + (random() % 14))));
    Bytes symbols(40);
    for (uint8_t& symbol : symbols) symbol = static_cast<uint8_t>(random() % counts.size());

    RangeEncoder out;
    write_prefix_code(out, counts, symbols);
    const Bytes stream = out.finish();
    RangeDecoder in(stream);
    Bytes found(symbols.size());
    read_prefix_code(in, counts.size(), found);
    ASSERT_EQ(found, symbols);
  }
}

TEST(Symbols, ASampleMissesNoRareSymbolAndCostsLittle) {
  Random random(5);
  constexpr size_t kCount = 500'001;
  Bytes contexts(kCount);
  Bytes symbols(kCount);
  std::array<Counts, 3> exact{};
  for (size_t i = 0; i < kCount; ++i) {
    contexts[i] = static_cast<uint8_t>(random() % 2);  // The third never occurs.
    symbols[i] = static_cast<uint8_t>(std::countr_zero(random()) / (1 + contexts[i]));
    if (i % 5000 == 0) symbols[i] = static_cast<uint8_t>(random());
    ++exact.at(contexts[i])[symbols[i]];
  }
  RangeEncoder out;
  write_symbols(out, count_symbols(symbols.data(), contexts.data(), kCount, 3), symbols.data(),
                contexts.data(), kCount);
  const Bytes stream = out.finish();
  EXPECT_LT(8.0 * static_cast<double>(stream.size()),
            1.03 * (entropy_bits(exact[0]) + entropy_bits(exact[1])));

  RangeDecoder in(stream);
  Bytes found(kCount);
  read_symbols(in, 256, 3, contexts.data(), kCount, found.data());
  EXPECT_EQ(found, symbols);
}

}  // namespace
}  // namespace shoestring
