// The way from tensors to a packet, shared by all that pack.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "exchange/draft.h"
#include "exchange/named.h"
#include "exchange/residual.h"
#include "packet/base.h"
#include "shoestring/packet.h"

namespace shoestring {

// Throws Error unless there is at most one budget, and it makes sense.
void check_options(const PackOptions& options);

bool has_budget(const PackOptions& options);

// The cap that `options` set on a packet of these tensors, if they set one. Ties count once.
std::optional<uint64_t> cap_of(const PackOptions& options, std::span<const Tensor> tensors);

// Names what takes the most of `minimum`. `other_bytes` are a checkpoint's that are not tensors.
[[noreturn]] void throw_too_small(uint64_t cap, uint64_t minimum, uint64_t other_bytes,
                                  Drafts drafts);

class Packer {
 public:
  // `tensors` comes from `checked`. `residuals` is empty, or has one or nullptr for each tensor.
  // All arguments must outlive this. Throws WrongBase and Error, and with residuals NonFinite.
  Packer(const Tensors& tensors, const Base* base, const PackOptions& options,
         std::span<const Residual* const> residuals = {},
         Strangers strangers = Strangers::kRefused);

  // Those of `draft_all`, surveyed and tied but not coded.
  std::span<const Draft> drafts() const { return drafts_; }

  // Call it once. Throws BudgetTooSmall and Error.
  ByteSpan write(const Extras& extras, const PacketAllocator& allocate);

  // For a writer that codes the drafts in its own order.
  Drafts all() const { return all_; }
  std::vector<CodedEntry*> entries() const { return {all_.begin(), all_.end()}; }
  NamedDrafts select_named() const { return {all_, owners_, options_.threads}; }

  // The drafts that have a payload of their own and no named codec.
  struct Unnamed {
    std::vector<Draft*> exact;
    std::vector<Draft*> negotiable;
  };
  Unnamed unnamed() const;

 private:
  const PackOptions& options_;
  std::optional<uint64_t> cap_;
  Header header_;
  std::vector<Draft> drafts_;
  std::vector<size_t> owners_;
  std::vector<Draft*> all_;
};

// The tensors that a policy may name: these, and those of the base that they leave out.
std::vector<Tensor> nameable(const Tensors& tensors, const Base* base);

// An allocator that resizes `bytes`.
PacketAllocator resizing(Bytes& bytes);

}  // namespace shoestring
