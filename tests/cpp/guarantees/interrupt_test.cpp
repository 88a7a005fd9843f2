// Calls that are stopped at every point where they can be.
#include <gmock/gmock.h>

#include "base/overlap.h"
#include "base/tensor.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace shoestring {
namespace {

struct Stopped : std::exception {};

// Stops `call` at its first check, then at its second, and so on until it gets through. Gives how
// often it was stopped.
template <class State>
int stop_everywhere(const std::function<void()>& call, const State& state) {
  const auto before = state();
  for (int stops = 0;; ++stops) {
    try {
      const InterruptScope scope([left = stops]() mutable {
        if (left-- == 0) throw Stopped();
      });
      call();
      return stops;
    } catch (const Stopped&) {
      EXPECT_EQ(state(), before) << "stopped at check " << stops;
    }
  }
}

Tensors model(uint64_t seed) {
  Random random(seed);
  return {{tensor_of("a", {40, 64}, low_rank_floats(40, 64, 2, random)),
           tensor_of("b", {300}, normal_floats(300, random), DType::kBFloat16)}};
}

TEST(Interrupt, LeavesASenderAsItWas) {
  const Tensors base = model(1);
  const Tensors next = model(2);
  Sender sender({.ratio = 10});
  Bytes packet = sender.pack(next, &base);
  const auto state = [&] { return sender.save(); };
  EXPECT_GT(stop_everywhere([&] { packet = sender.pack(next, &base); }, state), 2);
  EXPECT_GT(stop_everywhere([&] { sender.reclaim(packet); }, state), 2);
}

TEST(Interrupt, LeavesAnAggregatorAsItWas) {
  Aggregator total;
  total.add(pack(model(1)));
  const Bytes packet = pack(model(2), nullptr, {.ratio = 10});
  EXPECT_GT(
      stop_everywhere([&] { total.add(packet); }, [&] { return fingerprint(total.finish()); }), 2);
}

TEST(Interrupt, LeavesBothEndsOfAPatchAsTheyWere) {
  const Tensors receiver = copy_of(model(1));
  Publisher publisher(receiver, {.pack = {.ratio = 10}, .error_feedback = true});
  Bytes patch;
  EXPECT_GT(stop_everywhere([&] { patch = publisher.publish(model(2)); },
                            [&] { return publisher.save(); }),
            2);
  EXPECT_GT(stop_everywhere([&] { shoestring::apply(patch, receiver); },
                            [&] { return fingerprint(receiver); }),
            2);
  EXPECT_EQ(fingerprint(receiver), publisher.fingerprint());
}

TEST(Interrupt, StopsThePlanners) {
  using recompute::Mode;
  const recompute::Chain chain({{4, 4}, {8, 8, 0}, {3, 3, 3}, {3, 9, 9}, {3, 3}, {3, 3, 3}});
  const InterruptScope scope([] { throw Stopped(); });
  EXPECT_THROW(plan(chain, 22, {.mode = Mode::kExact}), Stopped);
  EXPECT_THROW(plan(chain, 22, {.mode = Mode::kFast}), Stopped);
  EXPECT_THROW(placement::place({{{3000, 3000}}}, 2, {.budget = 1 << 30}), Stopped);
}

TEST(Interrupt, AnEmptyScopeHidesTheOuterOneWhileItLives) {
  const InterruptScope outer([] { throw Stopped(); });
  {
    const InterruptScope inner(nullptr);
    EXPECT_NO_THROW(pack(model(1)));
  }
  EXPECT_THROW(pack(model(1)), Stopped);
}

}  // namespace
}  // namespace shoestring
