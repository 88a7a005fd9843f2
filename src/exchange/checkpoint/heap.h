// The part of a checkpoint's packet that is written as it is coded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/hash.h"
#include "exchange/draft.h"
#include "exchange/named.h"
#include "shoestring/checkpoint.h"

namespace shoestring {

// Payloads are written in waves. Within one, drafts must come in the order of their entries, the
// model's before the companions'. A draft that has been written holds nothing but its cost.
class Heap {
 public:
  // Starts the packet.
  Heap(PacketWriter write, int threads);

  // Of the packet so far.
  uint64_t size() const { return size_; }
  // Of the packet, if it were closed now with a table of this size.
  uint64_t size_with(uint64_t table) const;

  void write(ByteSpan bytes);

  // Later drafts may come earlier among the entries.
  void start_wave();

  // For drafts that hold their code.
  void write_coded(Drafts drafts);
  void write_named(const NamedDrafts& named, Drafts all);

  // Codes the drafts losslessly, a few tiles at a time, however large they are.
  void write_exactly(Drafts drafts);

  void close(ByteSpan table, size_t tensors);

 private:
  void count_done(Draft& draft);

  PacketWriter write_;
  int threads_;
  Hasher checksum_;
  uint64_t size_ = 0;
  uint64_t start_ = 0;
  size_t done_ = 0;
  uint8_t wave_ = 0;
};

// At least what `write_exactly` would add to the packet. It stops counting once that passes
// `limit`.
uint64_t measure_exactly(Drafts drafts, uint64_t limit, int threads);

}  // namespace shoestring
