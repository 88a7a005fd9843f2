// The order of a training step's passes, and what they cost.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shoestring/chain.h"

namespace shoestring::recompute {

enum class OpKind : uint8_t {
  kKeep,        // Fe_i: forward, keeping all that the backward pass needs
  kCheckpoint,  // CF_i: forward, keeping its input
  kDrop,        // Fn_i: forward, dropping its input
  kForward,     // F_i, or F_i->j for stages i to j: a plain forward, which replays as Fn
  kLoss,        // L
  kBackward,    // B_i
  kWrite,       // WM_i, RM_i and DM_i: markers, which cost nothing
  kRead,
  kDiscard,
};

struct Op {
  OpKind kind;
  uint32_t stage = 0;
  std::optional<uint32_t> last{};  // of F_i->j

  bool operator==(const Op&) const = default;
};

std::string to_string(const Op& op);

// Operations in order. Some runs of them may be nested schedules. It need not be one that can run.
class Schedule {
 public:
  Schedule() = default;
  explicit Schedule(std::vector<Op> ops) : ops_(std::move(ops)) {}

  // Takes names with spaces between them, and nested schedules in square brackets. Throws Error.
  static Schedule parse(std::string_view text);

  const std::vector<Op>& ops() const { return ops_; }  // depth first
  std::string text() const;
  std::string nested_text() const;  // with the brackets

  // The time of all but the loss. With no chain, each pass of a stage counts 1. Throws Error for a
  // stage that the chain lacks.
  double makespan(const Chain* chain = nullptr) const;

  // Adds to every stage's number. Throws Error if one would leave the range of 32 bits.
  Schedule shifted(int64_t by) const;

  // Drops the first element if it is a WM, and not a nested schedule.
  Schedule without_leading_write() const;

  // Removes Fe_p to Fe_q from before the first L and B_q to B_p from after it, which plain autograd
  // can run, and gives p if there are any. Throws Error if there is no L or the B's do not match.
  std::pair<Schedule, std::optional<uint32_t>> without_suffix() const;

  bool operator==(const Schedule&) const = default;

 private:
  struct Bracket {
    size_t before;  // this operation
    bool opens;

    bool operator==(const Bracket&) const = default;
  };

  void erase(size_t first, size_t count);

  std::vector<Op> ops_;
  std::vector<Bracket> brackets_;
};

struct Replay {
  uint64_t peak = 0;
  double time = 0;                // the loss included
  std::vector<double> ends{};     // for each operation, the time when it is done
  std::vector<uint64_t> bytes{};  // and the memory while it runs
};

// Starts with the chain's input alone. Throws Error unless each operation finds what it needs, and
// only that input's gradient is left.
Replay simulate(const Chain& chain, const Schedule& schedule);

}  // namespace shoestring::recompute
