// Taking back a packet that never counted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "decode/decoder.h"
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

// Makes a packet's receipt, from the tiles that it needs to be shown.
class ReceiptWriter {
 public:
  // For each entry, `residuals` has the index of its residual. The tiles must outlive this.
  ReceiptWriter(uint64_t checksum, const Decoder& decoder, std::span<const CodedTile> tiles,
                std::span<const size_t> residuals);

  // A bound on the memory that its records take.
  uint64_t most_bytes() const { return most_bytes_; }

  bool needs(size_t tile) const { return !receipt_.items[tiles_[tile].entry].changes.empty(); }
  // Threads may call it at once for different tiles.
  void record(size_t tile, const DecodedTile& decoded);

  Receipt& receipt() { return receipt_; }

 private:
  std::span<const CodedTile> tiles_;
  Receipt receipt_;
  uint64_t most_bytes_ = 0;
};

// Adds what the packet changed to the residuals, or throws CorruptPacket and changes none.
void add_back(Packet packet, const Receipt& receipt, std::span<Residual> residuals, int threads);

}  // namespace shoestring
