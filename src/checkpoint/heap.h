// The part of a checkpoint's packet that is written as it is coded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/hash.h"
#include "budget/job.h"
#include "encode/named.h"
#include "shoestring/checkpoint.h"

namespace shoestring {

// Payloads are written in waves. Within one, jobs must come in the order of their entries, the
// model's before the companions'. A job that has been written holds nothing but its cost.
class Heap {
 public:
  // Starts the packet.
  Heap(PacketWriter write, int threads);

  // Of the packet so far.
  uint64_t size() const { return size_; }
  // Of the packet, if it were closed now with a table of this size.
  uint64_t size_with(uint64_t table) const;

  void write(ByteSpan bytes);

  // Later jobs may come earlier among the entries.
  void start_wave();

  // For jobs that hold their code.
  void write_coded(Jobs jobs);
  void write_named(const NamedEncoder& named, Jobs all);

  // Codes the jobs losslessly, a few tiles at a time, however large they are.
  void write_exactly(Jobs jobs);

  void close(ByteSpan table, size_t tensors);

 private:
  void count_done(TensorJob& job);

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
uint64_t measure_exactly(Jobs jobs, uint64_t limit, int threads);

}  // namespace shoestring
