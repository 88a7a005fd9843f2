// The payload of an entry with a named codec: which values it holds, and then their codes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "codecs/codec.h"
#include "codecs/named/value_codec.h"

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

// An entry that is ready to be decoded.
struct NamedValues {
  std::shared_ptr<const Positions> positions;  // none if it has all values
  ValueReader read;
  bool is_exact;   // `read` gives values, not differences
  bool is_sparse;  // values that it does not have are zero, whatever the base

  void decode(const Reference& reference, const Tile& tile, Sink& sink) const;
};

// `coded` is what follows the head. Throws CorruptPacket and Unsupported.
NamedValues open_values(const CodecRow& codec, const Tensor& tensor, Variant variant,
                        std::shared_ptr<const Positions> positions, ByteSpan coded);

// Positions of elements as positions of values, of which a complex element has two.
Positions value_positions(DType dtype, Positions elements);

}  // namespace shoestring
