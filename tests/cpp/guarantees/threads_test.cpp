// Threads within a call, threads that share an object, and forks. `make test-tsan` runs these too.
#include <gmock/gmock.h>

#include <cstdlib>
#include <thread>

#include "base/overlap.h"
#include "base/tensor.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

constexpr int kThreads = 4;

// Of several tiles and tensors, and large enough that threads are started.
Tensors model(uint64_t seed) {
  Random random(seed);
  return {{tensor_of("wide", {40, 4200}, low_rank_floats(40, 4200, 3, random)),
           tensor_of("half", {200, 500}, update_floats(200, 500, random), DType::kBFloat16),
           tensor_of("bias", {300}, normal_floats(300, random))}};
}

void on_threads(const std::function<void()>& work) {
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) thread = std::jthread(work);
}

// The fingerprints and bytes that a round comes to, through every class.
auto round_with(PackOptions options, int threads) {
  options.threads = threads;
  const Tensors base = model(1);
  const Tensors next = model(2);
  Sender sender(options);
  const Bytes packet = sender.pack(next, &base);
  sender.reclaim(packet);
  Aggregator total(&base, Divisor::kElement, {.threads = threads});
  total.add(packet);
  Publisher publisher(base, {.pack = options, .error_feedback = true});
  const Tensors receiver = copy_of(base);
  shoestring::apply(publisher.publish(next), receiver, threads);
  return std::tuple(packet, sender.save(), fingerprint(total.finish()), publisher.save(),
                    fingerprint(unpack(packet, &base, {.threads = threads})),
                    fingerprint(receiver, threads));
}

TEST(Threads, ChangeNoResult) {
  for (const PackOptions& options : {PackOptions{},
                                     {.ratio = 50},
                                     {.snr = 10, .effort = Effort::kFast},
                                     {.policy = "topk(0.1)+quantile8"}}) {
    EXPECT_TRUE(round_with(options, kThreads) == round_with(options, 1));
  }
}

TEST(Threads, TakeTurnsAtOneObject) {
  Random random(1);
  const Tensors update{{tensor_of("a", {50, 64}, update_floats(50, 64, random))}};
  const PackOptions options{.ratio = 8};
  Sender sender(options);
  Aggregator total;
  Publisher publisher(allocate_tensors(update), {.pack = options});
  on_threads([&] {
    total.add(sender.pack(update));
    sender.set_options(options);
    Sender::load(sender.save());
    total.finish();
    publisher.publish(update);
    publisher.catch_up(std::nullopt);
    publisher.replica();
  });

  Sender lone_sender(options);
  Publisher lone_publisher(allocate_tensors(update), {.pack = options});
  for (int i = 0; i < kThreads; ++i) {
    lone_sender.pack(update);
    lone_publisher.publish(update);
  }
  EXPECT_EQ(sender.save(), lone_sender.save());
  EXPECT_EQ(publisher.save(), lone_publisher.save());
}

// A death test forks.
TEST(Fork, AChildIsToldIfAnObjectWasInUse) {
  const Tensors update{{tensor_of("a", {2}, {1, 2})}};
  Sender sender;
  const auto use_and_exit = [&] {
    try {
      sender.save();
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
      std::_Exit(1);
    }
    std::_Exit(0);
  };
  Bytes packet;
  sender.pack_into(
      [&](size_t nbytes) {
        EXPECT_EXIT(use_and_exit(), testing::ExitedWithCode(1), "when the process forked");
        packet.resize(nbytes);
        return std::span(packet);
      },
      update);
  EXPECT_EXIT(use_and_exit(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace shoestring
