// Data-parallel training on a number of bytes for each optimizer step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shoestring/all_reduce.h"
#include "shoestring/progress.h"
#include "shoestring/tensor.h"

namespace shoestring {

// All ranks must give the same, but for `rank` and `threads`.
struct SyncOptions {
  size_t rank = 0;
  size_t ranks = 2;
  uint64_t reserve_bytes = 0;  // to be saved up, for what the caller itself sends at the end
  int threads = 1;
};

// Some values of a tensor that follow each other in row-major order.
struct Slab {
  size_t tensor;
  uint64_t first;
  uint64_t count;
};

// How often each value meets, and how late the result is applied.
struct SyncPeriod {
  double steps = 0;
  uint64_t delay = 0;
};

// One rank of a run. The ranks hold *shared* weights with the same bits, and each has a residual:
// what its optimizer has done, and it has not sent yet. The model is cut into *parts*, which take
// turns to *meet*. At its turn, a part's update joins the residual, and the largest values of that
// are sent. A few steps later the meeting *lands*, and moves the shared weights.
//
// After each step of its optimizer, a rank does this:
//
//   sync.count_step();
//   while (sync.is_landing_due()) { wait for the oldest meeting; sync.land(its weights); }
//   while (sync.is_turn_due()) { meeting = sync.begin(weights); start meeting->exchange(...); }
//
// A rank that is alone never meets, and is always finished.
//
// Only `Meeting::exchange` may run beside other calls. The arguments called `weights` point to
// this rank's own values for each slab of the part, in the tensor's dtype, and are written to.
class Sync {
 public:
  class Meeting {
   public:
    virtual ~Meeting() = default;
    virtual size_t part() const = 0;
    // Packs, sends and receives. Call it once. The calls of `transport` must come in the order in
    // which the meetings have begun.
    virtual void exchange(const AllToAll& transport) = 0;
  };
  using Weights = std::span<void* const>;

  // Of the tensors it takes the names, the shapes and the dtypes, which are float32, float16 or
  // bfloat16. No part meets until it has a budget. Throws Unsupported and Error.
  Sync(std::vector<Tensor> layout, const SyncOptions& options);
  Sync(Sync&& other) noexcept;
  Sync& operator=(Sync&& other) noexcept;
  ~Sync();

  // The bytes that this rank may send for each step, to all others together. The parts change with
  // it, so no meeting may be under way. Throws Error, also if the ranks would next to never meet.
  void set_budget(double bytes_per_step);
  double budget() const;
  SyncPeriod period() const;

  size_t parts() const;
  std::span<const Slab> slabs(size_t part) const;

  // Call it for each part at the start, with the same values on every rank. Throws NonFinite.
  void share(size_t part, Weights weights);

  void count_step();
  bool is_turn_due() const;
  size_t next_part() const;
  std::shared_ptr<Meeting> begin(Weights weights);

  // Those that have begun and not landed, oldest first.
  std::vector<std::shared_ptr<Meeting>> meetings() const;
  bool is_landing_due() const;
  // Lands the oldest, whose `exchange` has ended. Throws NonFinite on every rank if one's weights
  // were not finite, and Error if one has failed. That meeting is then dropped, and its content
  // stays in the residuals.
  void land(Weights weights);

  // To end, a rank lands all meetings. While `is_finished` is false, it then begins a *closing*
  // one and lands that. So it keeps meeting any rank that has more steps to take. Last, it calls
  // `rejoin` for each part, which sets its weights to the shared ones. Training may then go on.
  std::shared_ptr<Meeting> begin_closing(Weights weights);
  bool is_finished() const;
  void rejoin(size_t part, Weights weights);

  uint64_t steps() const;
  uint64_t bytes_sent() const;
  // Counts bytes that the caller has sent itself against the budget.
  void charge(uint64_t bytes);
  Progress progress() const;  // in which a round is a period

  // The exchanges may still be running. After `load`, those of `meetings` must be run again.
  Bytes save() const;
  // Throws CorruptPacket, Unsupported, and Error for the state of another rank or model.
  void load(ByteSpan saved);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The budget that a link hides behind steps that take this long, or less if more would not help.
double budget_for_link(double bytes_per_second, double step_seconds, uint64_t values, size_t ranks);

}  // namespace shoestring
