// The way from tensors to a packet, shared by all that pack.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "budget/job.h"
#include "encode/make_jobs.h"
#include "encode/named.h"
#include "packet/base.h"
#include "shoestring/budget.h"
#include "shoestring/packet.h"

namespace shoestring {

// Names what takes the most of `minimum`. `other_bytes` are a checkpoint's that are not tensors.
[[noreturn]] void throw_too_small(uint64_t cap, uint64_t minimum, uint64_t other_bytes, Jobs jobs);

class Packer {
 public:
  // `tensors` comes from `checked`. All arguments must outlive this. Throws WrongBase and Error.
  Packer(const Tensors& tensors, const IndexedBase* base, const PackOptions& options);
  // For a caller that has called `make_jobs` itself, and has worked out the cap of the options. The
  // header and the cap serve `write` alone.
  Packer(std::vector<TensorJob> jobs, Header header, std::optional<uint64_t> cap,
         const PackOptions& options);

  // Surveyed and tied, but not coded until `write`.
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
  Budget budget_;
  std::optional<uint64_t> cap_;
  Header header_;
  std::vector<TensorJob> jobs_;
  std::vector<size_t> owners_;
  std::vector<TensorJob*> all_;
};

// An allocator that resizes `bytes`.
PacketAllocator resizing(Bytes& bytes);

}  // namespace shoestring
