// Checkpoints: a model, companions and blobs, written and read piece by piece.
#include <gmock/gmock.h>

#include <cmath>
#include <deque>

#include "base/parallel.h"
#include "checkpoint/batches.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

using testing::ElementsAre;

PacketWriter appending(Bytes& packet) {
  return [&packet](ByteSpan piece, size_t /*done*/) {
    packet.insert(packet.end(), piece.begin(), piece.end());
  };
}

Tensor weights(std::string name, const Shape& shape, uint64_t seed) {
  Random random(seed);
  return tensor_of(std::move(name), shape, normal_floats(Tensor{.shape = shape}.size(), random));
}

// The base's values where it has them, a little moved.
Tensor resized(const Tensor& base, uint64_t rows, uint64_t columns) {
  Random random(7);
  std::vector<float> values = normal_floats(rows * columns, random, 0.01F);
  const std::vector<double> old = doubles_of(base);
  for (size_t row = 0; row < std::min(rows, base.shape[0]); ++row) {
    for (size_t column = 0; column < std::min(columns, base.shape[1]); ++column)
      values[(row * columns) + column] += static_cast<float>(old[(row * base.shape[1]) + column]);
  }
  return tensor_of(base.name, {rows, columns}, values);
}

Bytes in_pieces(const CheckpointReader& reader, size_t index) {
  Bytes bytes(reader.layouts().items.at(index).nbytes());
  reader.read_in_pieces(std::array{index}, [&](size_t /*i*/, uint64_t offset, ByteSpan piece) {
    std::ranges::copy(piece, std::span(bytes).subspan(offset, piece.size()).begin());
  });
  return bytes;
}

Bytes blob_of(const Checkpoint& checkpoint, size_t index, ByteSpan reference = {}) {
  Bytes bytes;
  checkpoint.read_blob(
      index, reference,
      [&](ByteSpan piece) { bytes.insert(bytes.end(), piece.begin(), piece.end()); }, 2);
  return bytes;
}

TEST(Checkpoint, EveryReaderGivesTheSameValues) {
  const Tensors base{
      {weights("wide", {30, 2500}, 1), weights("rows", {40, 50}, 2), weights("both", {40, 50}, 3)}};
  const Tensors model{{resized(base.items[0], 30, 2500), resized(base.items[1], 43, 50),
                       resized(base.items[2], 38, 52), weights("new", {9}, 4)}};
  for (const PackOptions& options :
       {PackOptions{}, {.ratio = 30}, {.snr = 10}, {.policy = Policy("topk(0.1)+exp8")}}) {
    Bytes packet;
    pack_checkpoint(appending(packet), {}, model, &base, options);
    const Tensors whole = unpack(packet, &base);
    const CheckpointReader reader(packet, &base);
    for (size_t i = 0; i < model.items.size(); ++i) {
      EXPECT_EQ(whole.items.at(i).shape, model.items[i].shape);
      EXPECT_EQ(bytes_of(reader.read(i)), bytes_of(whole.items[i]));
      EXPECT_EQ(in_pieces(reader, i), bytes_of(whole.items[i]));
    }
    EXPECT_THROW(reader.read(4), Error);
  }
}

TEST(Checkpoint, AVeryWideTensorComesInRows) {
  const Tensors model{{weights("wide", {500, 17'000}, 1)}};
  Bytes packet;
  pack_checkpoint(appending(packet), {}, model);
  EXPECT_TRUE(in_pieces(CheckpointReader(packet), 0) == bytes_of(model.items[0]));
}

TEST(Checkpoint, ThreadsWriteAndReadAllThreeParts) {
  Random random(1);
  const Bytes known = random_bytes((4 << 20) + 5, random);
  const Bytes tail = random_bytes(100, random);
  const Tensors model{{weights("w", {1100, 1000}, 1)}};
  const Tensors base{{weights("state/0/exp_avg", {300, 400}, 2)}};
  const Tensors state{{resized(base.items[0], 300, 400), weights("state/0/step", {}, 3)}};

  Bytes packet;
  CheckpointWriter writer(appending(packet), {.threads = 3});
  writer.add_blob({});
  writer.add_blob(std::array<ByteSpan, 3>{known, {}, tail}, known);
  EXPECT_THAT(writer.finish(tail, {model}, {state, &base}),
              ElementsAre(std::nullopt, "state/0/exp_avg", std::nullopt));
  EXPECT_THROW(writer.add_blob({}), Error);
  EXPECT_EQ(fingerprint(unpack(packet)), fingerprint(model));

  const Checkpoint checkpoint(packet);
  EXPECT_THAT(checkpoint.blob_sizes(), ElementsAre(0, known.size() + tail.size()));
  Bytes joined = known;
  joined.insert(joined.end(), tail.begin(), tail.end());
  EXPECT_TRUE(blob_of(checkpoint, 1, known) == joined);
  EXPECT_THROW(blob_of(checkpoint, 1, tail), CorruptPacket);
  EXPECT_THROW(CheckpointReader(checkpoint, CheckpointPart::kCompanions), WrongBase);
  const CheckpointReader reader(checkpoint, CheckpointPart::kCompanions, &base, {.threads = 3});
  EXPECT_TRUE(in_pieces(reader, 0) == bytes_of(state.items[0]));
}

TEST(Checkpoint, SecondMomentsDecodeAlikeOnEveryTarget) {
  Random random(1);
  std::vector<float> squares = update_floats(200, 300, random);
  for (float& value : squares) value = value * value * 1e-8F;
  const Tensors state{{tensor_of("exp_avg_sq", {200, 300}, squares, DType::kBFloat16)}};
  Bytes packet;
  pack_checkpoint(appending(packet), {}, state, nullptr, {.bits = 3});
  const Tensors first = unpack(packet);
  on_every_target([&] { EXPECT_EQ(fingerprint(unpack(packet)), fingerprint(first)); });

  const std::vector<double> found = doubles_of(first.items[0]);
  double worst = 0;
  for (size_t i = 0; i < found.size(); ++i)
    worst = std::max(worst, std::abs(std::log2(found[i] / squares[i])));
  EXPECT_LT(worst, 2.5);
}

TEST(Checkpoint, BatchesCoverTheDraftsInOrder) {
  std::deque<TensorJob> jobs;
  std::vector<TensorJob*> all;
  for (const uint64_t millions : {30, 40, 50, 200, 1})
    all.push_back(&jobs.emplace_back(Entry{.tensor = {.shape = {millions, 1'000'000}}}, Update{}));
  const auto sizes = [&](uint64_t limit) {
    std::vector<size_t> counts;
    for (const Jobs batch : cut_into_batches(all, limit)) counts.push_back(batch.size());
    return counts;
  };
  EXPECT_THAT(sizes(1 << 20), ElementsAre(2, 1, 1, 1));
  EXPECT_THAT(sizes(1 << 30), ElementsAre(1, 1, 1, 1, 1));
}

TEST(Threads, TakeResultsInOrderAndStopAtAFailure) {
  const auto make = [](size_t i) { return i == 700 ? throw Error("made") : Bytes(i % 7); };
  for (const size_t count : {700, 2000}) {
    size_t next = 0;
    const auto take = [&](size_t i, const Bytes& bytes) {
      EXPECT_EQ(std::pair(i, bytes.size()), std::pair(next, next % 7));
      ++next;
    };
    if (count == 700) {
      parallel_in_order(count, 4, make, take);
      EXPECT_EQ(next, count);
    } else {
      EXPECT_THROW(parallel_in_order(count, 4, make, take), Error);
    }
  }
}

}  // namespace
}  // namespace shoestring
