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
  // A number for each tensor, or none. Tensors of different cohorts never share a packet. So runs
  // that hold the same values in one cohort keep them the same, whatever they hold in the others.
  std::vector<size_t> cohorts{};
  // Has the turns come in batches, of which one is under way at a time. That suits ranks which must
  // agree on each exchange beforehand, and on its success afterwards.
  bool in_batches = false;
};

// All of one tensor's state, as float32 values in row-major order.
template <class Float>
struct SyncValues {
  std::span<Float> shared;
  std::span<Float> residual;
  std::span<Float> update;  // what the rank's own weights have done since their last turn
};

// Some values of a tensor that follow each other in row-major order.
struct Slab {
  size_t tensor;
  uint64_t first;
  uint64_t count;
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
//   for each of sync.turns_due() { meeting = sync.begin(weights); start meeting->exchange(...); }
//
// A rank that is alone never meets. An update that is wild, as voices.h
// tells, is left out of its meeting, and its rank loses that part's residual.
//
// Only `Meeting::exchange` may run beside other calls. The arguments called `weights` point to
// this rank's own values for each slab of the part, in the tensor's dtype, and are written to.
class Sync {
 public:
  class Meeting {
   public:
    virtual ~Meeting() = default;
    virtual size_t part() const = 0;
    virtual bool is_finite() const = 0;  // this rank's update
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
  double period() const;  // the steps between two turns of a part

  // This rank takes `pace` steps, at most 1, while the fastest takes one. Budget, period and delay
  // are in steps of the fastest. Its updates count by `pace * samples`. Throws Error.
  void set_pace(double pace, double samples);

  // Goes on among other ranks, which all call it and have the same shared weights. It drops the
  // meetings under way, whose content stays in the residuals. Throws Error.
  void regroup(size_t rank, size_t ranks);

  size_t parts() const;
  std::span<const Slab> slabs(size_t part) const;

  // Call it for each part at the start, with the same values on every rank. Throws NonFinite.
  void share(size_t part, Weights weights);

  void count_step();
  size_t turns_due() const;
  size_t batch() const;  // the turns in one
  size_t next_part() const;
  std::shared_ptr<Meeting> begin(Weights weights);

  // Those that have begun and not landed, oldest first.
  std::vector<std::shared_ptr<Meeting>> meetings() const;
  bool is_landing_due() const;
  // Lands the oldest, whose `exchange` has ended. Throws Error on every rank if one has failed.
  // That meeting is then dropped, and its content stays in the residuals.
  void land(Weights weights);
  // Takes back what the weights have done since their last turn, as after a NaN.
  void drop_updates(size_t part, Weights weights);

  // To end, a rank lands all meetings. It then begins a *closing* one and lands that, until
  // `is_finished`. So it keeps meeting any rank that has more steps to take. Last, it calls
  // `rejoin` for each part, which adds the update to the residual and sets the weights to the
  // shared ones. That gives false if it has dropped values that are not finite. Training may then
  // go on.
  std::shared_ptr<Meeting> begin_closing(Weights weights);
  bool is_finished() const;
  bool rejoin(size_t part, Weights weights);

  uint64_t steps() const;
  void set_steps(uint64_t steps);
  uint64_t bytes_sent() const;
  uint64_t left_out() const;  // the meetings in which this rank's update has not counted
  // Counts bytes that the caller has sent itself against the budget. What has not been saved up is
  // taken from a fifth of each later step's.
  void charge(uint64_t bytes);
  Progress progress() const;  // in which a round is a period

  // A rank's state is what `save` gives, and each tensor's values. Those do not depend on how the
  // model is sharded, and the residuals and updates of several ranks add up. Here `weights` points
  // to the whole tensor. The exchanges may still be running.
  Bytes save() const;
  void read_values(size_t tensor, const void* weights, const SyncValues<float>& values) const;

  // No exchange may be running. Call `load` first, and afterwards run those of `meetings` again.
  // Throws CorruptPacket, Unsupported, and Error for the state of another rank or model.
  void load(ByteSpan saved);
  // The values must be finite. A weight is left as it is if it has that update already.
  void write_values(size_t tensor, void* weights, const SyncValues<const float>& values);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The budget that a link hides behind steps that take this long, or less if more would not help.
double budget_for_link(double bytes_per_second, double step_seconds, uint64_t values, size_t ranks);

}  // namespace shoestring
