// Following a Publisher over routes of several packets, and choosing those.
#include <gmock/gmock.h>

#include "packet/envelope.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

using testing::ElementsAre;
using testing::Optional;

// Float32 weights, of which a few percent change in bfloat16 with each step.
Tensors masters_after(int steps, size_t rows, size_t columns) {
  Random random(1);
  std::vector<float> weights = normal_floats(rows * columns, random, 0.02F);
  const std::vector<float> pace = normal_floats(columns, random, 1e-6F);
  for (size_t i = 0; i < weights.size(); ++i)
    weights[i] += static_cast<float>(steps) * pace[i % columns];
  const Tensor moving = tensor_of("moving", {rows, columns}, weights);
  Tensor tied = moving;
  tied.name = "tied";
  return {{moving, tensor_of("frozen", {3}, {1, 2, 3}), tied}};
}

struct Published {
  Published(size_t rows, size_t columns, const PackOptions& options = {})
      : publisher(masters_after(0, rows, columns), {.pack = options, .dtype = DType::kBFloat16}),
        first(publisher.replica()),
        packets(publisher.catch_up(std::nullopt)) {
    for (int step = 1; step <= 3; ++step)
      packets.push_back(publisher.publish(masters_after(step, rows, columns)));
  }

  std::vector<ByteSpan> route(ptrdiff_t from, ptrdiff_t to = 4) const {
    return {packets.begin() + from, packets.begin() + to};
  }

  Publisher publisher;
  Tensors first;
  std::vector<Bytes> packets;  // a full copy, and three patches
};

TEST(Subscriber, TakesARouteAsOneUpdateOnThreads) {
  for (const PackOptions& options : {PackOptions{}, PackOptions{.ratio = 400}}) {
    const Published run(140, 4100, options);
    Subscriber subscriber({.threads = 2});
    subscriber.follow(run.route(0, 1));
    subscriber.mark_read();
    subscriber.follow(run.route(1));
    EXPECT_EQ(fingerprint(subscriber.view()), run.publisher.fingerprint());
    EXPECT_THAT(subscriber.changed(), ElementsAre("moving", "tied"));

    std::vector<double> values = doubles_of(run.first.items[0]);
    Tensor changes = subscriber.changes("moving");
    const auto positions = std::exchange(changes.positions, nullptr);
    changes.shape = {positions->size()};
    EXPECT_TRUE(std::ranges::is_sorted(*positions));
    for (size_t i = 0; const double value : doubles_of(changes)) values[(*positions)[i++]] = value;
    EXPECT_TRUE(values == doubles_of(subscriber.view().items[0]));

    InPlaceSubscriber in_place({.threads = 2});
    in_place.adopt(run.first);
    in_place.prepare(run.first, run.route(1));
    EXPECT_EQ(fingerprint(run.first), in_place.fingerprint());
    in_place.apply(run.first);
    EXPECT_EQ(fingerprint(run.first), run.publisher.fingerprint());
  }
}

TEST(Subscriber, RefusesARouteThatDoesNotJoinUp) {
  const Published run(10, 100);
  Subscriber subscriber;
  EXPECT_THROW(subscriber.follow(run.route(1)), WrongBase);
  subscriber.follow(run.route(0, 2));
  EXPECT_THROW(subscriber.follow(run.route(3)), WrongBase);
  const Bytes plain = pack(run.first);
  EXPECT_THROW(subscriber.follow(std::vector<ByteSpan>{plain}), Unsupported);
  subscriber.follow(run.route(2));
  EXPECT_EQ(fingerprint(subscriber.view()), run.publisher.fingerprint());
}

TEST(Subscriber, NoChangeOfOneByteGivesOtherValues) {
  const Published run(40, 300);
  Random random(2);
  Subscriber sound;
  sound.follow(run.route(0, 2));
  for (size_t place = 0; place < run.packets[1].size(); ++place) {
    Bytes bad = run.packets[1];
    bad[place] ^= static_cast<uint8_t>(1 << (random() % 8));
    seal(bad);
    const Tensors live = run.publisher.replica();
    shoestring::apply(run.packets[0], live);
    InPlaceSubscriber subscriber;
    subscriber.adopt(live);
    try {
      subscriber.prepare(live, std::vector<ByteSpan>{bad});
      subscriber.apply(live);
      EXPECT_EQ(fingerprint(live), fingerprint(sound.view())) << place;
    } catch (const Error&) {
      EXPECT_EQ(fingerprint(live), fingerprint(run.first)) << place;
    }
  }
}

TEST(Publisher, MergesPatchesAndResumesFromARoute) {
  const Published run(140, 4100);
  const Bytes merged = run.publisher.patch_from(run.route(0, 1));
  EXPECT_LT(merged.size(), run.packets[1].size() + run.packets[2].size() + run.packets[3].size());
  shoestring::apply(merged, run.first);
  EXPECT_EQ(fingerprint(run.first), run.publisher.fingerprint());

  Publisher restarted(masters_after(9, 140, 4100), {.dtype = DType::kBFloat16});
  restarted.resume(run.route(0, 3));
  EXPECT_TRUE(restarted.publish(masters_after(3, 140, 4100)) == run.packets[3]);
}

TEST(ChooseRoute, TakesTheFewestBytesUnlessThatIsSlow) {
  std::vector<Hop> hops = {{{}, 30, 100'000'000}, {4, 8, 2'000'000}};
  for (uint64_t version = 0; version < 30; ++version)
    hops.push_back({version, version + 1, 800'000});
  EXPECT_THAT(choose_route(hops, 3, 9), Optional(ElementsAre(5, 1, 10)));
  EXPECT_THAT(choose_route(hops, std::nullopt, 30), Optional(ElementsAre(0)));
  EXPECT_THAT(choose_route(hops, 30, 30), Optional(ElementsAre()));
  EXPECT_EQ(choose_route(hops, 9, 3), std::nullopt);
  EXPECT_THAT(choose_route(hops, 10, 30, 1e7), Optional(testing::SizeIs(20)));
  EXPECT_THAT(choose_route(hops, 10, 30, 1e9), Optional(ElementsAre(0)));
  EXPECT_FALSE(outweighs_full_copy(hops, 1e6));
  EXPECT_TRUE(outweighs_full_copy(hops, 1e9));
}

}  // namespace
}  // namespace shoestring
