// Writing a packet's values over tensors, all or nothing.
#pragma once

#include "packet/base.h"
#include "packet/read.h"

namespace shoestring {

// As the public `apply`. If the packet has a base, it is bound to `target`.
void apply_packet(Packet& packet, const Base& target, int threads);

}  // namespace shoestring
