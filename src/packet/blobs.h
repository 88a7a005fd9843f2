// Bytes of a checkpoint that are not tensors. The only user of zstd.
//
// A blob is cut into frames that are coded on their own. It may have a *reference*: bytes that both
// ends hold, and that are likely to be much the same.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "shoestring/tensor.h"

namespace shoestring {

struct Blob {
  uint64_t size = 0;  // when decoded
  ByteSpan frames{};
};

// Codes the pieces as if they were joined, and hands `emit` the result in order. At
// best_level_bytes_left it takes a hundred times as long, for a tenth fewer bytes.
void encode_blob(std::span<const ByteSpan> pieces, ByteSpan reference, bool uses_best_level,
                 int threads, const std::function<void(ByteSpan)>& emit);

// Hands `take` the bytes in order. Takes untrusted frames, and throws CorruptPacket.
void decode_blob(const Blob& blob, ByteSpan reference, int threads,
                 const std::function<void(ByteSpan)>& take);

}  // namespace shoestring
