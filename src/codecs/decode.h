// Decoding a tile into memory.
#pragma once

#include <cstdint>

#include "base/memory.h"
#include "codecs/codec.h"

namespace shoestring {

// Undoes the reference's domain. Takes untrusted bytes, and throws CorruptPacket or Unsupported.
void decode_tile(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                 const Tile& tile, Sink& sink);

// Writes the tile to its place in the row-major `tensor`, which starts as zeros if there is no
// base. That memory may begin with the value at position `first`.
void decode_into(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                 const Tile& tile, void* tensor, size_t first = 0);

// A tile's values on their own.
class DecodedTile {
 public:
  DecodedTile(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
              const Tile& tile);

  const void* operator[](const Run& run) const { return values_.get() + (run.offset * size_); }

 private:
  size_t size_;
  Buffer<uint8_t> values_;
};

}  // namespace shoestring
