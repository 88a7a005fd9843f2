// The way from tensors to a packet, shared by all that pack.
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

// The cap that `options` set on a packet of these tensors, if they set one.
std::optional<uint64_t> cap_of(const PackOptions& options, const Tensors& tensors);

class Packer {
 public:
  // `tensors` comes from `checked`. `residuals` is empty, or has one or nullptr for each tensor.
  // All arguments must outlive this. Throws WrongBase and Error, and with residuals NonFinite.
  Packer(const Tensors& tensors, const Base* base, const PackOptions& options,
         std::span<const Residual* const> residuals = {},
         Strangers strangers = Strangers::kRefused);

  // One for each tensor, surveyed but not coded.
  std::span<const Draft> drafts() const { return drafts_; }

  // Call one of these, once. They throw BudgetTooSmall and Error.
  ByteSpan write(const Extras& extras, const PacketAllocator& allocate);
  void stream(const Extras& extras, ByteSpan manifest, const PacketWriter& write);

 private:
  // Codes these drafts but for the named ones. Under a budget, they must be all.
  void code(Drafts drafts);
  std::vector<CodedEntry*> entries() const { return {all_.begin(), all_.end()}; }

  const PackOptions& options_;
  std::optional<uint64_t> cap_;
  Header header_;
  std::vector<Draft> drafts_;
  std::vector<size_t> owners_;
  std::vector<Draft*> all_;
};

// An allocator that resizes `bytes`.
PacketAllocator resizing(Bytes& bytes);

}  // namespace shoestring
