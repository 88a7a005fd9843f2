// Telling an optimizer's state by its names in a checkpoint.
#pragma once

#include <cstdint>
#include <string_view>

namespace shoestring {

enum class StateKind : uint8_t {
  kNone,          // no optimizer's, or its copy of the weights
  kFirstMoment,   // a running mean of gradients
  kSecondMoment,  // a running mean or sum of their squares, which steps are divided by
  kOther,
};

// Takes a path such as "optimizer.pt/state/0/exp_avg".
StateKind classify_state(std::string_view name);

inline bool is_moment(StateKind kind) {
  return kind == StateKind::kFirstMoment || kind == StateKind::kSecondMoment;
}

}  // namespace shoestring
