#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <numeric>

#include "base/bytes.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "base/values.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(NameHash, IsStableButNotThePublicHash) {
  const std::string name = "layer.weight";
  EXPECT_EQ(NameHash()(name), NameHash()("layer.weight"));
  EXPECT_NE(NameHash()(name), NameHash()("layer.bias"));
  EXPECT_NE(NameHash()(name), hash(Bytes(name.begin(), name.end())));
}

TEST(Bytes, VarintsRoundTripAtEveryLength) {
  for (int bits = 0; bits < 64; ++bits) {
    for (const uint64_t value : {uint64_t{1} << bits, (uint64_t{2} << bits) - 1}) {
      ByteWriter out;
      out.varint(value);
      EXPECT_EQ(out.bytes().size(), varint_size(value));
      EXPECT_EQ(ByteReader(out.bytes()).varint(), value);
    }
  }
}

TEST(Bytes, ReaderRefusesWhatIsCutOrTooLong) {
  EXPECT_THROW(ByteReader(Bytes{0x80}).varint(), CorruptPacket);
  EXPECT_THROW(ByteReader(Bytes(11, 0xFF)).varint(), CorruptPacket);
  EXPECT_THROW(ByteReader(Bytes{3, 'a', 'b'}).text(), CorruptPacket);
  EXPECT_THROW(ByteReader(Bytes{2, 0}).count(), CorruptPacket);
  EXPECT_THROW(ByteReader(Bytes{0}).expect_end(), CorruptPacket);
}

TEST(Text, Utf8ExcludesOverlongFormsAndSurrogates) {
  EXPECT_TRUE(is_utf8("a\xC3\xA9\xE2\x82\xAC\xF0\x9F\x91\x9F"));
  for (const char* bad : {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\x80"}) {
    EXPECT_FALSE(is_utf8(bad)) << quote(bad);
  }
}

TEST(Text, QuotingEscapesWhatATerminalWouldObey) {
  EXPECT_EQ(quote("a\n\x1B[0m\xC2\x9B\xFF\xC3\xA9"), "'a\\x0a\\x1b[0m\\x9b\\xff\xC3\xA9'");
}

TEST(Values, FollowAnyStrides) {
  std::array<int16_t, 6> data{};
  std::iota(data.begin(), data.end(), 0);
  const auto read = [&](size_t first, const Shape& shape, const std::vector<int64_t>& strides) {
    const Tensor tensor{"", DType::kInt16, shape, &data.at(first), strides};
    std::vector<int16_t> values(tensor.size());
    Values(tensor).copy(0, values.size(), values.data());
    return values;
  };
  EXPECT_THAT(read(0, {3, 2}, {1, 3}), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(read(5, {2, 3}, {-3, -1}), ElementsAre(5, 4, 3, 2, 1, 0));
  EXPECT_THAT(read(1, {2, 1, 2}, {0, 99, 2}), ElementsAre(1, 3, 1, 3));
}

TEST(Tensors, InvalidViewsAreNamed) {
  const float value = 0;
  const auto check = [](const std::vector<Tensor>& items) { return [items] { checked({items}); }; };
  const Tensor good{"w", DType::kFloat32, {1}, &value};
  EXPECT_THAT(check({good, good}), ThrowsMessage<Error>(HasSubstr("two tensors are named 'w'")));
  EXPECT_THAT(check({{"w", DType::kFloat32, {1}}}), ThrowsMessage<Error>(HasSubstr("no data")));
  EXPECT_THAT(check({{"w", DType::kFloat32, {1}, &value, {1, 1}}}),
              ThrowsMessage<Error>(HasSubstr("stride")));
  EXPECT_THAT(check({{"w", DType::kFloat32, {uint64_t{1} << 32, uint64_t{1} << 32}, &value}}),
              ThrowsMessage<Error>(HasSubstr("too many")));
}

TEST(Parallel, RunsEachTaskOnceAndReportsTheLowestFailure) {
  std::atomic<size_t> sum = 0;
  parallel_for(100, 4, [&](size_t i) { sum += i; });
  EXPECT_EQ(sum, 4950);

  const auto fail_from_40 = [] {
    parallel_for(100, 4, [](size_t i) {
      if (i >= 40) throw Error(std::to_string(i));
    });
  };
  EXPECT_THAT(fail_from_40, ThrowsMessage<Error>(testing::StrEq("40")));
}

TEST(Parallel, TasksRoundToNearestAndTheCallerKeepsItsMode) {
  std::fesetround(FE_UPWARD);
  parallel_for(4, 2, [](size_t /*index*/) { EXPECT_EQ(std::fegetround(), FE_TONEAREST); });
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace shoestring
