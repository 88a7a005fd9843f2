// The way from tensors to a packet, shared by `pack` and `Sender`.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "exchange/draft.h"
#include "exchange/residual.h"
#include "packet/base.h"
#include "shoestring/packet.h"

namespace shoestring {

// Throws Error unless there is at most one budget, and it makes sense.
void check_options(const PackOptions& options);

class Packer {
 public:
  // `tensors` comes from `checked`. `residuals` is empty, or has one or nullptr for each tensor.
  // All arguments must outlive this. Throws WrongBase and Error.
  Packer(const Tensors& tensors, const std::optional<Base>& base, const PackOptions& options,
         std::span<const Residual* const> residuals = {});

  // One for each tensor, surveyed but not coded.
  std::span<const Draft> drafts() const { return drafts_; }

  // Call once. Throws BudgetTooSmall and Error.
  ByteSpan write(const Extras& extras, const PacketAllocator& allocate);

 private:
  std::optional<uint64_t> cap() const;

  const PackOptions& options_;
  Header header_;
  std::vector<Draft> drafts_;
  std::vector<size_t> owners_;
  std::vector<Draft*> all_;
};

// An allocator that resizes `bytes`.
PacketAllocator resizing(Bytes& bytes);

}  // namespace shoestring
