// Listing what a packet holds, without decoding it.
#pragma once

#include <cstdint>

#include "decode/bind.h"
#include "shoestring/packet.h"

namespace shoestring {

// Binds the packet if that is possible.
PacketInfo describe_packet(Packet packet, uint64_t nbytes, const BaseRef& base, Names names,
                           int threads);

}  // namespace shoestring
