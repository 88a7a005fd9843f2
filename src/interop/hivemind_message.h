// hivemind's `Tensor` message of protocol buffers. Its six fields do not warrant the library.
#pragma once

#include <cstdint>

#include "shoestring/tensor.h"

namespace shoestring {

struct HivemindMessage {
  ByteSpan buffer{};
  Shape shape{};
  bool requires_grad = false;
  DType dtype = DType::kFloat32;
  uint64_t compression = 0;
};

// Throws Unsupported for an axis of 2^32 or more.
Bytes write_hivemind_message(const HivemindMessage& message);

// Views `bytes`. Throws CorruptPacket and Unsupported.
HivemindMessage read_hivemind_message(ByteSpan bytes);

}  // namespace shoestring
