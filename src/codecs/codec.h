// The interface of a codec, and the table of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/memory.h"
#include "codecs/tiling.h"
#include "codecs/update.h"
#include "shoestring/tensor.h"

namespace shoestring {

// At most kBlock scattered values of a tile, each at a place of its own.
struct Changes {
  size_t count;
  const size_t* positions;  // in the tensor
  const void* values;
  const void* base;
  bool are_listed = false;  // the sender picked each, even one that it leaves as the base
};

// Where a decoder delivers one tile, in the tensor's dtype. The tile comes either as runs that
// cover it, or as one call to `keep_base` followed by any changes. Only floats have those.
class Sink {
 public:
  virtual ~Sink() = default;
  // Where to build a run, so that `put` need not copy it.
  virtual void* room_for(const Run& /*run*/, Block& scratch) { return scratch.data(); }
  virtual void put(const Run& run, const void* values) = 0;
  virtual void keep_base() = 0;
  virtual void change(const Changes& changes) = 0;
};

// Codecs hold no state. No bytes at all is a valid tile in each, and means "as the base".
class Codec {
 public:
  // The smaller the positive `tolerance`, the closer the result; each codec says how.
  virtual Bytes encode(const Update& update, const Tile& tile, double tolerance) const = 0;

  // Takes untrusted bytes, and throws CorruptPacket or Unsupported.
  virtual void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
                      Sink& sink) const = 0;

 protected:
  ~Codec() = default;  // trivial, so that each codec is a constant
};

// Permanent. 0 is taken: it marks a tied entry.
enum class CodecId : uint8_t {
  kLossless = 1,
  kAuto = 2,
  kRelative = 3,
  kLowRank = 4,
  kSparse = 5,
  kRaw = 6,
  kFp16 = 7,
  kBf16 = 8,
  kMeanStd16 = 9,
  kUniform8 = 10,
  kQuantile8 = 11,
  kBlockwise8 = 12,
  kSignSplit8 = 13,
  kExp8 = 14,
};

class ValueCodec;

struct CodecRow {
  CodecId id;
  std::string_view name;
  // It has one of these: it codes tile by tile, or gives each value a code of one size.
  const Codec& (*codec)();
  const ValueCodec& (*value_codec)();
  bool lossy;             // if so, it takes finite floating-point values only
  bool factored = false;  // two factors come before the tiles, and their product adds to the base
};

std::span<const CodecRow> codec_table();

// Throws Unsupported if the table has no such id.
const CodecRow& find_codec(uint64_t id);
inline const CodecRow& find_codec(CodecId id) { return find_codec(static_cast<uint64_t>(id)); }

}  // namespace shoestring
