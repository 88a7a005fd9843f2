// Giving a packet its base.
#pragma once

#include <cstdint>

#include "packet/read.h"

namespace shoestring {

// Whose names the entries take, where the base is another form of the sender's.
enum class Names : uint8_t {
  kSenders,
  // Entries are then added at the end for the names that are tied here and that the sender lacked.
  kReceivers,
};

// Afterwards the entries' slots are those of `base`, and two entries may have the same. Throws
// WrongBase, with the name of a tensor that differs if it can be known. Does nothing to a packet
// that needs no base.
void bind_base(Packet& packet, const IndexedBase* base, Names names = Names::kReceivers);

// For those who hold one tensor for each slot. Throws WrongBase unless an entry that repeats a slot
// decodes as the first did.
void check_repeat(const Packet& packet, size_t entry);

}  // namespace shoestring
