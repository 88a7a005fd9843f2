#include "stream/feedback.h"

#include <utility>

namespace shoestring {

Shortfall::Shortfall(const Packet& packet, std::span<const TensorJob> jobs,
                     std::vector<Residual*> residuals)
    : packet_(packet), jobs_(jobs), residuals_(std::move(residuals)) {
  std::vector<size_t> holders(jobs.size(),
                              1);  // of each one's memory, that will go on sharing it
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (!has_residual(packet.entries[i])) residuals_[i] = nullptr;
    const Residual* source = source_of(i);
    if (source != nullptr && source->bytes().data() == residuals_[i]->bytes().data())
      ++holders[packet.entries[i].tied_to.value_or(i)];
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (must_keep(i) && residuals_[i]->holders() != holders[i])
      copies_.emplace(i, residuals_[i]->copy());
  }
}

const Residual* Shortfall::source_of(size_t entry) const {
  const std::optional<size_t> source = packet_.entries[entry].tied_to;
  return residuals_[entry] != nullptr && source ? residuals_[*source] : nullptr;
}

bool Shortfall::must_keep(size_t entry) const {
  const ReadEntry& read = packet_.entries[entry];
  return residuals_[entry] != nullptr && source_of(entry) == nullptr &&
         (residuals_[entry]->is_open() || find_codec(read.codec).lossy ||
          read.head.selection != Selection::kAll);
}

void Shortfall::keep(Commit& commit, std::span<const CodedTile> tiles, int threads,
                     std::span<Bytes* const> records) {
  for (size_t i = 0; i < residuals_.size(); ++i) {
    Residual* residual = residuals_[i];
    if (residual == nullptr) continue;
    if (jobs_[i].update.finite) residual->is_signed = !packet_.entries[i].nonnegative;
    if (const auto copy = copies_.extract(i)) residual->share(copy.mapped());
    if (const Residual* source = source_of(i)) residual->share(*source);
  }
  commit.for_each(tiles.size(), threads_for(values_in(tiles), threads), [&](size_t i) {
    const auto& [index, place, tile, bytes] = tiles[i];
    const ReadEntry& entry = packet_.entries[index];
    Bytes* record = records.empty() ? nullptr : records[i];
    if (record == nullptr && !must_keep(index)) return;
    const DecodedTile decoded(entry.codec, bytes, entry.reference, tile);
    if (record != nullptr) *record = record_change(entry.reference, decoded, tile);
    // This cannot be done twice, so it comes last, and allocates nothing.
    if (must_keep(index))
      residuals_[index]->keep_shortfall(jobs_[index].update.values, decoded, tile);
  });
}

}  // namespace shoestring
