// Other projects' wire formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

struct HivemindOptions {
  bool requires_grad = false;
  bool widen_bfloat16 = true;  // to float32 when it is sent raw, as hivemind does by default
  int threads = 1;
};

// A serialized `runtime_pb2.Tensor`. `codec` is raw, fp16, meanstd16, uniform8, quantile8 or
// blockwise8, and follows upstream's rules. A dtype that it cannot take is sent raw.
//
// Throws NonFinite unless the values are finite or sent raw, and Error.
Bytes to_hivemind(const Tensor& tensor, std::string_view codec,
                  const HivemindOptions& options = {});

// Takes untrusted bytes. Throws CorruptPacket, NonFinite and Unsupported.
Tensor from_hivemind(ByteSpan bytes);

// CE-FedAvg's Golomb-Rice code of strictly ascending indices, given the share that was dropped.
struct GolombStream {
  Bytes bytes;
  uint64_t bits;  // before the padding
  int shift;      // the paper's b*
};

// Both throw Error, and the second CorruptPacket unless `bytes` are exactly `count` indices.
GolombStream to_golomb(std::span<const uint64_t> indices, double dropped);
std::vector<uint64_t> from_golomb(ByteSpan bytes, size_t count, double dropped);

}  // namespace shoestring
