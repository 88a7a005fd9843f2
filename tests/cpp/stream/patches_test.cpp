// Patching in place and Publisher, with bytes that pass their checksum.
#include <gmock/gmock.h>

#include "packet/envelope.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

// Weights after `steps` small steps, each of which changes a few percent of the bfloat16 ones.
Tensors model_after(int steps, size_t rows = 60) {
  Random random(1);
  std::vector<float> weights = normal_floats(rows * 700, random, 0.02F);
  for (int step = 0; step < steps; ++step) {
    const std::vector<float> change = normal_floats(weights.size(), random, 1e-6F);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] += change[i];
  }
  const std::vector<float> few(weights.begin(), weights.begin() + 3000);
  return {{tensor_of("sparse", {rows, 700}, weights, DType::kBFloat16),
           tensor_of("dense", {30, 100}, few)}};
}

TEST(Apply, GivesTheSameBitsOnEveryTarget) {
  const Tensors wanted = model_after(1, 3100);
  const Tensors base = model_after(0, 3100);
  const Bytes patch = pack(wanted, &base);
  on_every_target([&] {
    EXPECT_TRUE(pack(wanted, &base, {.threads = 2}) == patch);
    const Tensors live = unpack(pack(base));
    shoestring::apply(patch, live, 2);
    EXPECT_EQ(fingerprint(live), fingerprint(wanted));
  });
}

TEST(Apply, WritesTheResultThatWasPackedOrNothing) {
  Random random(2);
  const Tensors wanted = model_after(1);
  const Tensors base = model_after(0);
  const Bytes good = pack(wanted, &base);
  const Bytes copy = pack(base);
  int wrong_results = 0;
  for (size_t place = 0; place < good.size(); ++place) {
    Bytes bad = good;
    bad[place] ^= static_cast<uint8_t>(1 << (random() % 8));
    seal(bad);
    const Tensors live = unpack(copy);
    try {
      shoestring::apply(bad, live);
      EXPECT_EQ(fingerprint(live), fingerprint(wanted)) << place;
    } catch (const Error& error) {
      EXPECT_EQ(fingerprint(live), fingerprint(base)) << place;
      if (std::string_view(error.what()).find("not those that were packed") != std::string::npos)
        ++wrong_results;
    }
  }
  EXPECT_GT(wrong_results, 100);
}

TEST(Publisher, BringsAStaleReceiverUpToDate) {
  const Tensors receiver = model_after(0);
  Publisher publisher(receiver, {.pack = {.ratio = 50}, .history = 2});
  publisher.publish(model_after(1));
  publisher = Publisher::load(publisher.save());
  publisher.publish(model_after(2));
  const std::vector<Bytes> packets = publisher.catch_up(fingerprint(receiver));
  EXPECT_EQ(packets.size(), 2);
  for (const Bytes& packet : packets) shoestring::apply(packet, receiver);
  EXPECT_EQ(fingerprint(receiver), publisher.fingerprint());
  EXPECT_EQ(fingerprint(publisher.replica()), publisher.fingerprint());
}

TEST(Publisher, NoChangeOfOneSavedByteDoesWorseThanThrow) {
  Random random(3);
  const auto model = [&] { return Tensors{{tensor_of("w", {9, 9}, normal_floats(81, random))}}; };
  Publisher publisher(model(), {.pack = {.ratio = 4}, .error_feedback = true});
  publisher.publish(model(), {{"step", int64_t{1}}});
  const Bytes good = publisher.save();
  int refused = 0;
  for (size_t trial = 0; trial < 4 * good.size(); ++trial) {
    Bytes bad = good;
    bad[trial / 4] = static_cast<uint8_t>(random());
    seal(bad);
    try {
      Publisher loaded = Publisher::load(bad);
      loaded.publish(model());
      loaded.catch_up(std::nullopt);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace shoestring
