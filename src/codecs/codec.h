// The interface of a codec, and its row in the table of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "base/memory.h"
#include "codecs/tiling.h"
#include "codecs/update.h"
#include "kernels/golomb.h"
#include "shoestring/tensor.h"

namespace shoestring {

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

// Decodes the tiles of one entry. Threads may call it at once.
class TileDecoder {
 public:
  // Takes untrusted bytes, and throws CorruptPacket or Unsupported.
  virtual void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
                      Sink& sink) const = 0;

  // Whether a valid tile holds differences alone, so that it decodes to them if it is given no
  // base.
  virtual bool holds_only_differences(ByteSpan /*bytes*/) const { return false; }

  // If this decoder adds a costly prediction to the base, one that leaves it out and so checks the
  // same bytes sooner. A prediction moves every value, but keeps a finite one finite.
  virtual const TileDecoder* without_prediction() const { return nullptr; }

 protected:
  ~TileDecoder() = default;  // trivial, so that each codec is a constant
};

// Codes each tile on its own, and holds no state. No bytes at all is a valid tile, and means "as
// the base".
class Codec : public TileDecoder {
 public:
  // The smaller the positive `tolerance`, the closer the result; each codec says how.
  virtual Bytes encode(const Update& update, const Tile& tile, double tolerance) const = 0;

 protected:
  ~Codec() = default;
};

// Permanent. kUpstream keeps the rules of the project that a codec comes from, faults and all.
enum class Variant : uint8_t { kUsual = 0, kUpstream = 1, kScaled = 2 };

// What all tiles of an entry have in common. Its bytes are untrusted, and must outlive the decoder
// that is opened from it.
struct Context {
  const Tensor& tensor;  // its name, dtype and shape
  ByteSpan bytes;        // factors, say, or a named codec's codes
  Variant variant = Variant::kUsual;
  std::shared_ptr<const Positions> positions{};  // of the values that it holds; none for all
};

// How an entry's payload is laid out.
enum class Framing : uint8_t {
  kTiles,
  kContextAndTiles,      // the context has its length in front
  kSelectionAndContext,  // which values it holds, and then their codes; its tiles have no bytes
};

// In multiplications, beyond the few that any value takes.
struct DecodingWork {
  double to_open = 0;
  double for_all_tiles = 0;
};

// A codec's number in a packet is permanent. Only those that the encoder picks by itself have a
// name here. 0 is taken: it marks a tied entry.
enum class CodecId : uint8_t {
  kLossless = 1,
  kAuto = 2,
  kRelative = 3,
  kLowRank = 4,
  kSparse = 5,
  kRaw = 6,
};

class ValueCodec;

// All that the rest of the library knows of a codec. It asks the row, and never compares ids.
struct CodecRow {
  CodecId id;
  std::string_view name;
  Framing framing;

  // Both throw CorruptPacket and Unsupported. Most codecs take no work worth counting.
  std::shared_ptr<const TileDecoder> (*open)(const CodecRow& row, const Context& context);
  DecodingWork (*count_work)(const Context& context) = nullptr;

  // It has one of these to encode with: tile by tile, or with a code of one size for each value.
  const Codec& (*tile_codec)() = nullptr;
  const ValueCodec& (*value_codec)() = nullptr;

  bool is_lossy = true;    // if so, it takes finite floating-point values only
  bool has_step = false;   // its tolerance is a step that a budget can search; it takes logarithms
  bool is_sparse = false;  // it carries a sparse tensor, which is zero outside its selection

  bool needs_context() const { return framing != Framing::kTiles; }
  bool has_selection() const { return framing == Framing::kSelectionAndContext; }
};

}  // namespace shoestring
