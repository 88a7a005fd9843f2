// One tile of a packet between being checked and being counted.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "aggregate/mean.h"
#include "decode/tiles.h"

namespace shoestring {

// Room for the scattered differences of one packet, kept from one packet to the next.
class Stage {
 public:
  // Empties the stage. It takes at most a byte for each of the packet's values.
  void reset(size_t values);

  // Nothing if the stage is full. Threads may call this at once.
  SparseDifferences take(size_t count);

 private:
  Buffer<size_t> positions_;
  Buffer<double> amounts_;
  size_t capacity_ = 0;
  std::atomic<size_t> used_ = 0;
};

// An Aggregator must know that a whole packet is good before it counts any of it. A tile's
// scattered changes are kept from that check; anything larger is decoded a second time.
class StagedTile {
 public:
  // Throws CorruptPacket and NonFinite.
  void check(const ReadEntry& entry, const CodedTile& coded, Stage& stage);

  // If it throws bad_alloc, a second call counts the rest.
  void count(const ReadEntry& entry, const CodedTile& coded, Mean& mean);

 private:
  class Checker;

  std::vector<SparseDifferences> batches_;
  bool is_kept_ = true;
  size_t counted_ = 0;  // of the pieces that the decoder delivers
};

}  // namespace shoestring
