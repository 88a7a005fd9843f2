// Moving what a packet lacks into the residuals of its entries.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/commit.h"
#include "budget/job.h"
#include "decode/tiles.h"
#include "stream/residual.h"

namespace shoestring {

// It goes by the packet's own bytes, so the residuals are true to what a receiver decodes, rounding
// included.
class Shortfall {
 public:
  // Allocates what the residuals will need, and changes none. There is one for each entry of the
  // bound and opened packet, or nullptr. All arguments must outlive this.
  Shortfall(const Packet& packet, std::span<const TensorJob> jobs,
            std::vector<Residual*> residuals);

  // `records` is empty, or has for each tile nullptr or a place for its `record_change`.
  void keep(Commit& commit, std::span<const CodedTile> tiles, int threads,
            std::span<Bytes* const> records = {});

 private:
  // Entries are tied only if their residuals are equal, and those come to share their memory.
  const Residual* source_of(size_t entry) const;
  bool must_keep(size_t entry) const;

  const Packet& packet_;
  std::span<const TensorJob> jobs_;
  std::vector<Residual*> residuals_;
  std::map<size_t, Residual> copies_;  // for the entries that have no memory to themselves
};

}  // namespace shoestring
