#include <gmock/gmock.h>

#include <cmath>
#include <ranges>
#include <set>

#include "base/dtype.h"
#include "base/tensor.h"
#include "codecs/decode.h"
#include "codecs/table/table.h"
#include "kernels/range_coder.h"
#include "samples.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// One tensor through one codec, tile by tile.
struct Trip {
  Trip(const Tensor& tensor, const Tensor* base, bool prefers_speed = false)
      : tensor(tensor), tiling(tensor.dtype, tensor.shape) {
    update.reference.dtype = value_type(tensor.dtype);
    if (base != nullptr) update.reference.base = Values(*base);
    update.values = Values(tensor);
    update.prefers_speed = prefers_speed;
  }

  std::vector<Bytes> encode(CodecId codec, double tolerance) const {
    std::vector<Bytes> tiles;
    tiles.reserve(tiling.size());
    for (size_t i = 0; i < tiling.size(); ++i) {
      tiles.push_back(find_codec(codec).tile_codec().encode(update, tiling[i], tolerance));
    }
    return tiles;
  }

  Tensor decode(CodecId codec, const std::vector<Bytes>& tiles) const {
    const Tensor out = allocate_tensors({{tensor}}).items[0];
    for (size_t i = 0; i < tiling.size(); ++i) {
      decode_into(find_codec(codec).tile_codec(), tiles[i], update.reference, tiling[i],
                  writable(out));
    }
    return out;
  }

  Tensor through(CodecId codec, double tolerance) const {
    return decode(codec, encode(codec, tolerance));
  }

  Tensor tensor;
  Tiling tiling;
  Update update;
};

auto tile_codecs() {
  return codec_table() |
         std::views::filter([](const CodecRow& row) { return row.tile_codec != nullptr; });
}

TEST(Tiling, CoversEachValueOnce) {
  for (const Shape& shape : std::vector<Shape>{{},
                                               {0, 3},
                                               {1},
                                               {257},
                                               {2'100'001},
                                               {1, 1, 5000},
                                               {70'001, 3},
                                               {3, 2049},
                                               {1100, 4099},
                                               {3, 100, 130},
                                               {64, 3, 7, 7}}) {
    const Tiling tiling(DType::kFloat32, shape);
    Bytes seen(tiling.values());
    for (size_t index = 0; index < tiling.size(); ++index) {
      const Tile tile = tiling[index];
      ASSERT_LE(tile.count, Tile::kMaxValues);
      tile.for_each_run([&](const shoestring::Run& run) {
        ASSERT_LE(run.count, kBlock);
        ASSERT_EQ(tile.offset(run.position), run.offset);
        for (size_t i = 0; i < run.count; ++i) ++seen.at(run.position + i);
      });
    }
    EXPECT_EQ(std::ranges::count(seen, 1), std::ssize(seen)) << testing::PrintToString(shape);
  }
}

TEST(EveryCodec, ReturnsHalfPrecisionOnesAsOnes) {
  const Tensor ones = tensor_of("", {5, 10}, std::vector<float>(50, 1), DType::kFloat16);
  for (const CodecRow& row : tile_codecs()) {
    for (const double tolerance : {1.0, 0.125, 0x1p-12}) {
      EXPECT_EQ(bytes_of(Trip(ones, nullptr).through(row.id, tolerance)), bytes_of(ones))
          << row.name << " " << tolerance;
    }
  }
}

TEST(EveryCodec, SpendsNothingOnAnUnchangedTile) {
  Random random(1);
  const Tensor tensor = tensor_of("", {300}, normal_floats(300, random));
  for (const CodecRow& row : tile_codecs()) {
    const Trip trip(tensor, &tensor);
    EXPECT_THAT(trip.encode(row.id, 0.01), testing::ElementsAre(testing::IsEmpty())) << row.name;
    EXPECT_EQ(bytes_of(trip.through(row.id, 0.01)), bytes_of(tensor)) << row.name;
  }
}

// Past the checksum, a damaged tile may decode to other values, but it must do nothing worse.
TEST(EveryCodec, DecodesOrRefusesDamagedTiles) {
  Random random(2);
  const Tensor base = tensor_of("", {20'001}, normal_floats(20'001, random, 0.01F));
  const Tensor tensor = tensor_of("", {20'001}, update_floats(177, 113, random));
  for (const CodecRow& row : tile_codecs()) {
    int refused = 0;
    for (const double tolerance : {1e-7, 0.05, 1.0, 8.0}) {
      for (const bool prefers_speed : {false, true}) {
        const Trip trip(tensor, &base, prefers_speed);
        const Bytes good = trip.encode(row.id, tolerance)[0];
        for (int trial = 0; trial < 60; ++trial) {
          Bytes bad = good;
          bad[random() % (trial % 2 == 0 ? std::min<size_t>(bad.size(), 40) : bad.size())] ^=
              static_cast<uint8_t>(1 << (random() % 8));
          if (trial % 5 == 0) bad.resize(1 + (random() % bad.size()));
          try {
            trip.decode(row.id, {bad});
          } catch (const Error&) {
            ++refused;
          }
        }
      }
    }
    EXPECT_GT(refused, 100) << row.name;
  }
}

TEST(Lossless, KeepsAnyBitsOfAnyDtypeAndBarelyGrowsThem) {
  Random random(3);
  for (size_t id = 0; id <= static_cast<size_t>(DType::kOpaque); ++id) {
    if (!is_dtype(id)) continue;
    const auto dtype = static_cast<DType>(id);
    const Bytes old_bytes = random_bytes(5003 * size_of(dtype), random);
    const Tensor base = tensor_of_bytes("", dtype, {5003}, old_bytes);
    for (const uint64_t rarity : {1U, 5U, 300U}) {
      Bytes bytes = old_bytes;
      for (uint8_t& byte : bytes)
        byte = random() % rarity == 0 ? static_cast<uint8_t>(random()) : byte;
      const Tensor tensor = tensor_of_bytes("", dtype, {5003}, bytes);
      for (const Trip& trip : {Trip(tensor, nullptr), Trip(tensor, &base)}) {
        const std::vector<Bytes> tiles = trip.encode(CodecId::kLossless, 1);
        EXPECT_EQ(bytes_of(trip.decode(CodecId::kLossless, tiles)), bytes) << dtype_name(dtype);
        EXPECT_LE(tiles[0].size(), bytes.size() + 8) << dtype_name(dtype);
      }
    }
  }
}

TEST(Relative, KeepsEachValueWithinItsOwnTolerance) {
  Random random(4);
  std::vector<float> floats = normal_floats(1000, random, 10);
  for (float& value : floats) value = std::exp(value) * (random() % 2 == 0 ? 1.0F : -1.0F);
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16}) {
    const Tensor tensor = tensor_of("", {1000}, floats, dtype);
    const Tensor base = tensor_of("", {1000}, normal_floats(1000, random), dtype);
    const std::vector<double> wanted = doubles_of(tensor);
    const std::vector<double> found =
        doubles_of(Trip(tensor, &base).through(CodecId::kRelative, 0x1p-5));
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], wanted[i], std::abs(wanted[i]) * 0x1p-5) << dtype_name(dtype);
    }
  }
}

TEST(Auto, StaysWithinAStepInEveryForm) {
  Random random(5);
  const Tensor tensor = tensor_of("", {301, 203}, update_floats(301, 203, random));
  const Tensor base = tensor_of("", {301, 203}, normal_floats(tensor.size(), random, 0.1F));
  const std::vector<double> wanted = doubles_of(tensor);
  std::set<size_t> openings;
  for (const double step : {1e-6, 1e-3, 0.3, 4.0, 20.0}) {
    for (const bool prefers_speed : {false, true}) {
      const Trip trip(tensor, &base, prefers_speed);
      const std::vector<Bytes> tiles = trip.encode(CodecId::kAuto, step);
      openings.insert(RangeDecoder(tiles[0]).number(SIZE_MAX));
      const std::vector<double> found = doubles_of(trip.decode(CodecId::kAuto, tiles));
      for (size_t i = 0; i < found.size(); ++i) {
        ASSERT_NEAR(found[i], wanted[i], (0.8 * step) + (3e-7 * std::abs(wanted[i]))) << step;
      }
    }
  }
  EXPECT_THAT(openings, testing::ElementsAre(0, 1, 2, 6)) << "adaptive, Rice, dense, with verbatim";
}

TEST(Auto, ContextsSaveBytesWhereScalesVary) {
  Random random(6);
  std::vector<float> floats = update_floats(400, 300, random);
  const Tensor ordered = tensor_of("", {400, 300}, floats);
  std::ranges::shuffle(floats, random);
  const Tensor shuffled = tensor_of("", {400, 300}, floats);
  for (const double step : {1.0, 10.0}) {
    const auto size = [&](const Tensor& tensor) {
      return static_cast<double>(Trip(tensor, nullptr).encode(CodecId::kAuto, step)[0].size());
    };
    EXPECT_LT(size(ordered), 0.85 * size(shuffled)) << step;
  }
}

TEST(Auto, SaysThatAnUnknownFeatureNeedsANewerVersion) {
  RangeEncoder out;
  out.number(8);
  const Trip trip(tensor_of("", {1}, {1}), nullptr);
  const Bytes tile = out.finish();
  EXPECT_THAT([&] { trip.decode(CodecId::kAuto, {tile}); },
              testing::ThrowsMessage<Unsupported>(testing::HasSubstr("newer shoestring")));
}

}  // namespace
}  // namespace shoestring
