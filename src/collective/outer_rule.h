// How the ranks' packets move the shared weights, for a given number of bits.
//
// Packets carry the few values whose residual has grown largest. A value that keeps its direction
// gets there soon, and noise cancels or decays while it waits. So the sparser the packets, the
// surer each value in them is, and the further it may move the shared weights. The figures were
// found by training, and are the same on every CPU.
#pragma once

#include <cstddef>

namespace shoestring {

struct OuterRule {
  double bits;    // that are worth sending, for each value and step
  double period;  // steps between a value's meetings
  double gain;    // on the mean, for a value that one rank alone has sent
  double lead;    // the share of its residual that a rank keeps in its own weights
  double decay;   // of the residual, for each step
};

// From so many bits on, the ranks simply average their weights after every step.
inline constexpr double kDenseBits = 2;

// For packets that may have so many bits for each value and step, cut into so many shares.
OuterRule outer_rule_for(double bits, size_t shares);

// Gives the rule a longer period. Each packet then has more bits, so the gain may have to fall.
OuterRule stretched(OuterRule rule, double period);

// The same for ranks that go back to the shared weights at each meeting, and so have no lead.
struct MoveRule {
  double gain = 1;
  double keep = 1;  // of the residual, for each meeting
};

// For packets with so many bits for each value, once in so many steps.
MoveRule move_rule_for(double bits, double period);

}  // namespace shoestring
