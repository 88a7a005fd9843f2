// The start of a named codec's payload, which says which values the entry holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/bytes.h"
#include "codecs/codec.h"

namespace shoestring {

// Permanent. All but the first and the last come with their own indices.
enum class Selection : uint8_t { kAll = 0, kTopK = 1, kIndices = 2, kNonzero = 3, kLike = 4 };

// What comes before the codec's own bytes.
struct Head {
  Selection selection = Selection::kAll;
  Variant variant = Variant::kUsual;
  size_t owner = 0;  // for kLike, the entry whose indices these are
  size_t count = 0;  // for own indices, as are the next two
  GolombCode code{};
  ByteSpan indices{};

  bool has_indices() const { return selection != Selection::kAll && selection != Selection::kLike; }
  // As in a recipe: "topk+signsplit8(upstream)".
  std::string describe(std::string_view codec) const;
};

Bytes write_head(const Head& head);
// Throws CorruptPacket and Unsupported.
Head read_head(ByteReader& in);

// Positions of elements as positions of values, of which a complex element has two.
Positions value_positions(DType dtype, Positions elements);

}  // namespace shoestring
