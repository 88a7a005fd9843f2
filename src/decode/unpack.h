// What all readers of whole tensors share.
#pragma once

#include <cstdint>

#include "decode/bind.h"
#include "decode/tiles.h"
#include "shoestring/packet.h"

namespace shoestring {

// Throws Unsupported if a bound packet asks for more than the reader allows.
void check_limits(const Packet& packet, SparseTiles sparse, uint64_t max_decoded_bytes);

// The tensor that starts at an entry of a bound packet, with its rim if it has one.
Tensor decode_tensor(const Packet& packet, size_t entry, int threads);

// Binds the packet if that is possible, and lists it.
PacketInfo describe_packet(Packet packet, uint64_t nbytes, const Tensors* base, Names names,
                           int threads);

}  // namespace shoestring
