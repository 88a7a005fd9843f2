#include <algorithm>
#include <array>

#include "shoestring/error.h"
#include "shoestring/schedule.h"

namespace shoestring::recompute {
namespace {

// Of stage i: its input, all that the stage before has kept, and its input's gradient.
enum Value : uint8_t { kInput, kKept, kGradient };

class Machine {
 public:
  explicit Machine(const Chain& chain) : chain_(chain.profile()), is_live_(chain.stages() + 1) {
    add(kInput, 0);
  }

  // Gives the memory while it runs. Throws Error.
  int64_t run(OpKind kind, size_t stage) {
    const size_t stages = chain_.ftime.size();
    if (kind > OpKind::kBackward) return live_;
    if (kind != OpKind::kLoss && stage >= stages) throw Error("the chain has no such stage");
    const size_t i = kind == OpKind::kLoss ? stages : stage;
    if (!is_live_[i][kInput] && !is_live_[i][kKept]) throw Error("its input is not there");
    return kind < OpKind::kLoss ? forward(kind, i) : backward(i);
  }

  double time() const { return time_; }
  bool is_done() const { return count_ == 1 && is_live_[0][kGradient]; }

 private:
  int64_t forward(OpKind kind, size_t i) {
    add(kind == OpKind::kKeep ? kKept : kInput, i + 1);
    const int64_t bytes = live_ + chain_.ftmp[i];
    if (kind == OpKind::kDrop || kind == OpKind::kForward) release(kInput, i);
    time_ += chain_.ftime[i];
    return bytes;
  }

  int64_t backward(size_t i) {
    const int64_t bytes = live_ + chain_.btmp[i];
    if (i < chain_.ftime.size()) {
      if (!release(kKept, i + 1)) throw Error("no Fe has kept what it needs");
      if (!release(kGradient, i + 1)) throw Error("its output's gradient is not there");
    }
    release(kInput, i);
    add(kGradient, i);
    time_ += chain_.btime[i];
    return bytes;
  }

  int64_t size_of(Value value, size_t i) const {
    return value == kKept ? chain_.xbar[i] : chain_.x[i];
  }

  void add(Value value, size_t i) {
    if (std::exchange(is_live_[i][value], true)) throw Error("its result is there already");
    live_ += size_of(value, i);
    ++count_;
  }

  bool release(Value value, size_t i) {
    if (!std::exchange(is_live_[i][value], false)) return false;
    live_ -= size_of(value, i);
    --count_;
    return true;
  }

  const Profile& chain_;
  std::vector<std::array<bool, 3>> is_live_;
  size_t count_ = 0;
  int64_t live_ = 0;
  double time_ = 0;
};

}  // namespace

Replay simulate(const Chain& chain, const Schedule& schedule) {
  Machine machine(chain);
  Replay replay;
  for (const Op& op : schedule.ops()) {
    int64_t bytes = 0;
    try {
      for (size_t stage = op.stage; stage <= op.last.value_or(op.stage); ++stage) {
        bytes = std::max(bytes, machine.run(op.kind, stage));
      }
    } catch (const Error& error) {
      throw Error("operation " + std::to_string(replay.ends.size() + 1) + ", " + to_string(op) +
                  ", cannot run: " + error.what());
    }
    replay.ends.push_back(machine.time());
    replay.bytes.push_back(static_cast<uint64_t>(bytes));
    replay.peak = std::max(replay.peak, replay.bytes.back());
  }
  if (!machine.is_done()) throw Error("the schedule does not end with the input's gradient alone");
  replay.time = machine.time();
  return replay;
}

}  // namespace shoestring::recompute
