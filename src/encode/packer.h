// The way from tensors to a packet, shared by all that pack.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "budget/job.h"
#include "encode/named.h"
#include "packet/base.h"
#include "shoestring/packet.h"
#include "stream/residual.h"

namespace shoestring {

// Throws Error unless there is at most one budget, and it makes sense.
void check_options(const PackOptions& options);

bool has_budget(const PackOptions& options);

// The cap that `options` set on a packet of these tensors, if they set one. Ties count once.
std::optional<uint64_t> cap_of(const PackOptions& options, std::span<const Tensor> tensors);

// Names what takes the most of `minimum`. `other_bytes` are a checkpoint's that are not tensors.
[[noreturn]] void throw_too_small(uint64_t cap, uint64_t minimum, uint64_t other_bytes, Jobs jobs);

class Packer {
 public:
  // `tensors` comes from `checked`. `residuals` is empty, or has one or nullptr for each tensor.
  // All arguments must outlive this. Throws WrongBase and Error, and with residuals NonFinite.
  Packer(const Tensors& tensors, const Base* base, const PackOptions& options,
         std::span<const Residual* const> residuals = {},
         MissingFromBase missing = MissingFromBase::kRefused);

  // Those of `make_jobs`, surveyed and tied but not coded.
  std::span<const TensorJob> jobs() const { return jobs_; }

  // Call it once. Throws BudgetTooSmall and Error.
  ByteSpan write(const Extras& extras, const PacketAllocator& allocate);

  // For a writer that codes the jobs in its own order.
  Jobs all() const { return all_; }
  std::vector<CodedEntry*> entries() const { return {all_.begin(), all_.end()}; }
  NamedEncoder select_named() const { return {all_, owners_, options_.threads}; }

  // The jobs that have a payload of their own and no named codec.
  struct Unnamed {
    std::vector<TensorJob*> exact;
    std::vector<TensorJob*> budgeted;
  };
  Unnamed unnamed() const;

 private:
  const PackOptions& options_;
  std::optional<uint64_t> cap_;
  Header header_;
  std::vector<TensorJob> jobs_;
  std::vector<size_t> owners_;
  std::vector<TensorJob*> all_;
};

// The tensors that a policy may name: these, and those of the base that they leave out.
std::vector<Tensor> nameable(const Tensors& tensors, const Base* base);

// An allocator that resizes `bytes`.
PacketAllocator resizing(Bytes& bytes);

}  // namespace shoestring
