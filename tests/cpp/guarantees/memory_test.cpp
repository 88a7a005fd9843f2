// Calls that run out of memory at every point where they can.
#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "base/overlap.h"
#include "base/tensor.h"
#include "samples.h"
#include "shoestring/shoestring.h"

namespace {

// The allocation that finds it at 1 fails.
std::atomic<int64_t> countdown = 0;

void* allocate_or_fail(size_t size) {
  void* block = countdown.fetch_sub(1) == 1 ? nullptr : std::malloc(size + 1);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) { return allocate_or_fail(size); }
[[gnu::noinline]] void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size + 1);
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*size*/) noexcept { std::free(block); }

namespace shoestring {
namespace {

// Has each of the last allocations of `call` fail in turn, and some of the earlier ones. Each time
// it must either throw and leave the state as it was, or get through as if nothing had happened.
template <class Make, class Call, class State>
void fail_everywhere(const Make& make, const Call& call, const State& state_of) {
  auto clean = make();
  const auto before = state_of(clean);
  countdown = 0;
  call(clean);
  const int64_t allocations = -countdown;
  const auto after = state_of(clean);
  ASSERT_NE(before, after);

  int survived = 0;
  for (int64_t nth = allocations; nth > 0; nth -= allocations - nth < 250 ? 1 : 97) {
    auto subject = make();
    countdown = nth;
    try {
      call(subject);
      countdown = 0;
      ASSERT_EQ(state_of(subject), after) << "allocation " << nth;
      ++survived;
    } catch (const std::bad_alloc&) {
      ASSERT_EQ(state_of(subject), before) << "allocation " << nth;
    }
  }
  EXPECT_GT(survived, 0);
}

Tensors model(uint64_t seed, bool is_tied = true) {
  Random random(seed);
  Tensors tensors{{tensor_of("a", {24, 32}, low_rank_floats(24, 32, 2, random)),
                   tensor_of("b", {200}, normal_floats(200, random), DType::kBFloat16),
                   tensor_of("c", {24, 32}, normal_floats(768, random))}};
  if (is_tied) tensors.items[2].data = tensors.items[0].data;
  return tensors;
}

const Tensors& base() {
  static const Tensors kBase = model(1);
  return kBase;
}

TEST(OutOfMemory, LeavesASenderWhole) {
  const Tensors tied = model(2);
  const Tensors untied = model(3, false);
  const auto save = [](const Sender& sender) { return sender.save(); };
  Bytes packet;
  const auto pack_tied = [&](Sender& sender) { packet = sender.pack(tied, &base()); };
  fail_everywhere([] { return Sender({.ratio = 10}); }, pack_tied, save);

  Sender used({.ratio = 10});
  pack_tied(used);
  const auto load = [saved = used.save()] { return Sender::load(saved); };
  fail_everywhere(load, [&](Sender& sender) { sender.reclaim(packet); }, save);
  fail_everywhere(load, [&](Sender& sender) { sender.pack(untied, &base()); }, save);
}

TEST(OutOfMemory, LeavesAPublisherWhole) {
  const Tensors next = model(2, false);
  const Extras extras = {{"step", int64_t{1}}};
  fail_everywhere([] { return Publisher(base(), {.pack = {.ratio = 10}, .error_feedback = true}); },
                  [&](Publisher& publisher) { publisher.publish(next, extras); },
                  [](const Publisher& publisher) {
                    return std::pair(publisher.save(), publisher.fingerprint());
                  });
}

TEST(OutOfMemory, LeavesAnAggregatorWhole) {
  const Bytes first = pack({{base().items[1]}});
  const Bytes second = pack(model(2, false), nullptr, {.ratio = 10}, {{"loss", 0.5}});
  const auto make = [&] {
    Aggregator total(nullptr, Divisor::kTensor);
    total.add(first);
    return total;
  };
  fail_everywhere(
      make, [&](Aggregator& total) { total.add(second); },
      [](const Aggregator& total) { return pack(total.finish(), nullptr, {}, total.extras()); });
}

TEST(OutOfMemory, LeavesPatchedTensorsWhole) {
  const Bytes patch = pack(model(2), &base(), {.ratio = 10});
  fail_everywhere([] { return copy_of(base()); },
                  [&](const Tensors& tensors) { shoestring::apply(patch, tensors); },
                  [](const Tensors& tensors) { return fingerprint(tensors); });
}

}  // namespace
}  // namespace shoestring
