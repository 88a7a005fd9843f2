// What the encoder has seen change, so that a Publisher need not decode its own exact patch.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "budget/job.h"
#include "decode/checked_tile.h"

namespace shoestring {

class ChangeLog {
 public:
  // Listens to the jobs that will be coded exactly, and takes at most `nbytes`.
  void attach(std::span<TensorJob> jobs, uint64_t nbytes);

  // Nothing for a tile that it has not heard of, or had no room for.
  KeptChanges find(size_t job, const Tile& tile) const;

 private:
  void add(size_t job, const Tile& tile, const Changes& changes, size_t size);

  ChangeArena arena_;
  std::mutex mutex_;
  std::map<std::pair<size_t, size_t>, Changes> changes_;  // by job and the tile's first position
};

}  // namespace shoestring
