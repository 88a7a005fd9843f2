// Packets with a good checksum and bad contents.
#include "packet/packet.h"

#include <gmock/gmock.h>

#include "kernels/range_coder.h"
#include "packet/fields.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Bytes sealed(const Bytes& body, uint8_t version = kPacketEnvelope.version) {
  ByteWriter out;
  Envelope{kPacketEnvelope.magic, version, ""}.begin(out);
  out.raw(body);
  out.fixed(uint64_t{0});
  Bytes packet = out.take();
  seal(packet);
  return packet;
}

// A list of one tensor with no values sent.
Bytes empty_entry(DType dtype, const Shape& shape, uint64_t descriptor) {
  ByteWriter out;
  out.raw(Bytes{Header::kIsList, 0, 1});
  write_layout(out, {"", dtype, shape});
  out.varint(descriptor);
  out.varint(0);
  return sealed(out.bytes());
}

// A list of one matrix whose factors state their rank and no more, and of entries tied to it.
Bytes low_rank_claim(const Shape& shape, size_t rank, uint8_t ties) {
  RangeEncoder factors;
  factors.number(rank - 1);
  ByteWriter payload;
  payload.sized(factors.finish());
  ByteWriter out;
  out.raw(Bytes{Header::kIsList, 0, static_cast<uint8_t>(1 + ties)});
  write_layout(out, {"", DType::kFloat32, shape});
  out.varint(0x40);
  out.sized(payload.bytes());
  for (int i = 0; i < ties; ++i) {
    write_layout(out, {"", DType::kFloat32, shape});
    out.raw(Bytes{0, 0});
  }
  return sealed(out.bytes());
}

TEST(Packet, UnknownNumbersAskForANewerVersion) {
  for (const Bytes& packet :
       {sealed({0, 0, 0}, 2), sealed({8, 0, 0}), sealed({0, 1, 0, 9, 0}),
        empty_entry(DType::kFloat32, {1}, 0x7F0), empty_entry(DType::kFloat32, {1}, 0x17),
        empty_entry(static_cast<DType>(99), {1}, 0x10)}) {
    EXPECT_THAT([&] { unpack(packet); }, ThrowsMessage<Unsupported>(HasSubstr("newer shoestring")));
  }
}

TEST(Packet, HugeClaimsAreRefusedBeforeAnythingIsAllocated) {
  const Bytes huge = empty_entry(DType::kFloat32, {1 << 25, 1 << 25}, 0x10);
  EXPECT_THAT([&] { unpack(huge); }, ThrowsMessage<Unsupported>(HasSubstr("max_decoded_bytes")));
  EXPECT_THROW(Aggregator().add(huge), Unsupported);
  EXPECT_EQ(inspect(huge).entries.at(0).shape, Shape({1 << 25, 1 << 25}));
  EXPECT_THROW(unpack(empty_entry(DType::kFloat32, {uint64_t{1} << 62, 4}, 0x10)), CorruptPacket);

  const Bytes small = empty_entry(DType::kFloat32, {10}, 0x10);
  EXPECT_EQ(unpack(small, nullptr, {.max_decoded_bytes = 40}).items.at(0).size(), 10);
  EXPECT_THROW(unpack(small, nullptr, {.max_decoded_bytes = 39}), Unsupported);
}

TEST(Packet, HugeWorkIsRefusedBeforeAnyIsDone) {
  const auto refused = ThrowsMessage<Unsupported>(HasSubstr("too small for the work"));
  for (const Bytes& packet :
       {low_rank_claim({40'000, 40'000}, 256, 0), low_rank_claim({1 << 24, 64}, 16, 0),
        low_rank_claim({4000, 4000}, 256, 100)}) {
    EXPECT_THAT([&] { unpack(packet); }, refused);
    EXPECT_THAT([&] { Aggregator().add(packet); }, refused);
    EXPECT_THAT([&] { CheckpointReader reader(packet); }, refused);
  }
  // These get as far as their factors.
  EXPECT_THROW(unpack(low_rank_claim({4000, 4000}, 256, 0)), CorruptPacket);
  EXPECT_THROW(unpack(low_rank_claim({4000, 4000}, 256, 100), nullptr,
                      {.max_decoded_bytes = uint64_t{1} << 40}),
               CorruptPacket);
}

TEST(Packet, TensorsAreCountedBeforeTheyAreRead) {
  ByteWriter out;
  out.raw(Bytes{Header::kIsList, 0});
  out.sized(Bytes(kMaxTensors + 1));
  EXPECT_THAT([&] { unpack(sealed(out.bytes())); },
              ThrowsMessage<CorruptPacket>(HasSubstr("over 1048576 tensors")));
  const Tensors many{std::vector<Tensor>(kMaxTensors + 1), true};
  EXPECT_THAT([&] { pack(many); }, ThrowsMessage<Unsupported>(HasSubstr("limit of 1048576")));
}

TEST(Packet, ContradictionsAreCorrupt) {
  EXPECT_THROW(unpack(sealed({0, 0, 0, 0})), CorruptPacket) << "a byte left over";
  EXPECT_THROW(unpack(empty_entry(DType::kInt32, {1}, 0x20)), CorruptPacket) << "lossy integers";
  EXPECT_THROW(unpack(empty_entry(DType::kFloat32, {1}, 0x00)), CorruptPacket) << "tied to itself";
}

TEST(Packet, NoChangeOfOneByteDoesWorseThanThrow) {
  Random random(1);
  const Tensors base{{tensor_of("a", {20, 30}, normal_floats(600, random)),
                      tensor_of("bn.running_var", {8}, normal_floats(8, random)),
                      tensor_of_bytes("n", DType::kInt64, {}, random_bytes(8, random))}};
  Tensors tensors = base;
  tensors.items[0] = tensor_of("a", {20, 30}, low_rank_floats(20, 30, 1, random));
  tensors.items[1] = tensor_of("bn.running_var", {8}, normal_floats(8, random));

  for (const Tensors* against : {&base, static_cast<const Tensors*>(nullptr)}) {
    const Bytes good =
        pack(tensors, against, {.max_bytes = 250}, {{"tags", std::vector<Scalar>{true, 0.5}}});
    int refused = 0;
    for (size_t trial = 0; trial < 20 * good.size(); ++trial) {
      Bytes bad = good;
      bad[trial / 20] = static_cast<uint8_t>(random());
      seal(bad);
      try {
        Aggregator total(against, Divisor::kAll, {.max_decoded_bytes = 1 << 20});
        total.add(bad);
        total.finish();
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 1000);
  }
}

}  // namespace
}  // namespace shoestring
