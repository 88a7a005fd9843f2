// Taking a DEFLATE stream apart from the bytes that it stands for, and putting it together again.
//
// Tensors in a compressed archive are coded as tensors. To give the archive back bit for bit,
// deflating them anew will not do, as no two compressors are bound to agree. So the compressor's
// choices are kept: its blocks, codes and matches. For weights, they take a few percent of the
// stream.
#pragma once

#include "shoestring/tensor.h"

namespace shoestring {

// All of a raw DEFLATE stream but its literals. Throws CorruptPacket unless it is one whole stream.
Bytes strip_literals(ByteSpan stream);

// The inverse, given what the stream inflates to. Takes untrusted bytes, and throws CorruptPacket.
Bytes restore_literals(ByteSpan choices, ByteSpan inflated);

}  // namespace shoestring
