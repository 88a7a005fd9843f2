// Packing and unpacking a model that is larger than memory, a tensor at a time.
//
// The tensors, the base and the packet are meant to be mapped files. The packet is an ordinary one.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Takes a packet piece by piece, with the number of tensors that are done.
using PacketWriter = std::function<void(ByteSpan piece, size_t done)>;

// As `pack`, but a tensor with no twin in the base travels whole, and the packet carries
// `manifest`: any bytes that tell how the tensors were stored. With no budget, little more than one
// tensor's code is held at a time. With one, the whole packet is.
void pack_checkpoint(const PacketWriter& write, ByteSpan manifest, const Tensors& tensors,
                     const Tensors* base = nullptr, const PackOptions& options = {},
                     const Extras& extras = {});

// Views the packet and the base's values, which must outlive it. Throws as `unpack` does.
class CheckpointReader {
 public:
  explicit CheckpointReader(ByteSpan packet, const Tensors* base = nullptr,
                            const UnpackOptions& options = {});
  CheckpointReader(CheckpointReader&&) noexcept;
  CheckpointReader& operator=(CheckpointReader&&) noexcept;
  ~CheckpointReader();

  ByteSpan manifest() const;

  // Names, dtypes and shapes, with no values. In a list, names are positions.
  Tensors layouts() const;

  // Decodes one of those. A sparse one comes dense.
  Tensor read(size_t index) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoestring
