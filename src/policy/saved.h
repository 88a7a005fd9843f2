// A policy as part of a saved Sender.
#pragma once

#include "base/bytes.h"
#include "shoestring/policy.h"

namespace shoestring {

void write_policy(ByteWriter& out, const Policy& policy);

// Takes untrusted bytes, and throws CorruptPacket and Unsupported.
Policy read_policy(ByteReader& in);

}  // namespace shoestring
