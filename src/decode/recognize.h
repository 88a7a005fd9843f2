// Recognizing a packet's base in another form of the same model.
//
// One model has other names under DDP or torch.compile, has one name for tied tensors once it is
// saved, and has none as a list. Each form that the sender may have had is tried against the
// packet's fingerprint, so a wrong guess is never taken.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "packet/packet.h"

namespace shoestring {

// The sender's base, made of the receiver's tensors.
struct SendersBase {
  std::vector<NamedSlot> slots;  // for each of the sender's, its name there and its slot here

  struct Follower {
    size_t slot;    // which the sender's base lacks
    size_t leader;  // which it is tied to
  };
  std::vector<Follower> followers{};
};

struct Recognition {
  std::optional<SendersBase> found;
  bool has_same_layout = false;  // if none is found: some form differs in its values alone
};

// `header` has a base.
Recognition recognize(const Header& header, const IndexedBase& base);

}  // namespace shoestring
