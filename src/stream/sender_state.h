// Everything that a Sender remembers, and its saved form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "base/tensor.h"
#include "shoestring/options.h"
#include "stream/receipt.h"
#include "stream/residual.h"

namespace shoestring {

struct SenderState {
  PackOptions options;
  std::vector<Residual> residuals{};  // one for each name ever packed
  NameIndex names{};
  std::deque<Receipt> receipts{};  // the oldest first
};

Bytes save_state(const SenderState& state);

// Takes untrusted bytes, and throws CorruptPacket and Unsupported.
SenderState load_state(ByteSpan saved);

}  // namespace shoestring
