// Everything that a Sender remembers, and its saved form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "base/tensor.h"
#include "shoestring/options.h"
#include "stream/residual.h"

namespace shoestring {

// What it takes to reclaim a packet without its base.
struct Receipt {
  struct Item {
    size_t residual;
    // For each tile, what it changed (see `record_change`). Empty where the packet alone says so.
    std::vector<Bytes> changes{};
  };

  uint64_t checksum = 0;      // the packet's
  std::vector<Item> items{};  // one for each of its entries
};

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
