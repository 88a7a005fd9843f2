// One rank's message to another: a packet of a share, or why there is none, padded to a known size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "collective/shares.h"

namespace shoestring {

// The first byte. The content follows, after its length.
enum class SlotKind : uint8_t { kPacket = 0, kOverflow = 1, kFailure = 2 };

// A failure's cause is cut to fit.
Bytes write_slot(SlotKind kind, std::string_view cause, size_t size);

// Packs the share's pieces of `values`. `sizes` has the root mean square of each before its
// residual was added. A piece of size 0 is left out.
Bytes pack_slot(const Share& share, std::span<const float> values, std::span<const double> sizes,
                const AllReduceOptions& options);

// A slot that has been checked and decoded.
class Slot {
 public:
  // Throws CorruptPacket, and Error with the cause if `rank` has failed.
  Slot(ByteSpan bytes, const Share& share, size_t rank, int threads);

  bool is_overflow() const { return is_overflow_; }
  bool holds(size_t piece) const { return pieces_[piece] != nullptr; }

  // Adds its values times `factor` at their places in the bucket.
  void add_to(std::span<float> sums, float factor) const;

 private:
  const Share* share_;
  bool is_overflow_ = false;
  Tensors decoded_;
  std::vector<const float*> pieces_;
};

}  // namespace shoestring
