#include "stream/change_log.h"

#include <cstring>

#include "base/dtype.h"

namespace shoestring {

void ChangeLog::attach(std::span<TensorJob> jobs, uint64_t nbytes) {
  arena_.reset(nbytes);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].recipe.is_named()) continue;
    const size_t size = size_of(jobs[i].update.reference.dtype);
    jobs[i].update.on_list = [this, i, size](const Tile& tile, const Changes& changes) {
      add(i, tile, changes, size);
    };
  }
}

KeptChanges ChangeLog::find(size_t job, const Tile& tile) const {
  const auto found = changes_.find({job, tile.first});
  if (found == changes_.end()) return std::nullopt;
  return std::vector{found->second};
}

void ChangeLog::add(size_t job, const Tile& tile, const Changes& changes, size_t size) {
  const size_t position_bytes = changes.count * sizeof(size_t);
  uint8_t* room = arena_.take(position_bytes + (changes.count * size));
  if (room == nullptr) return;
  const Changes copy{
      changes.count,
      static_cast<const size_t*>(std::memcpy(room, changes.positions, position_bytes)),
      std::memcpy(room + position_bytes, changes.values, changes.count * size), nullptr};
  const std::scoped_lock lock(mutex_);
  changes_.insert_or_assign({job, tile.first}, copy);
}

}  // namespace shoestring
