// Which values of a tile are coded: all of them, or a list of those that changed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/memory.h"
#include "codecs/codec.h"
#include "kernels/range_coder.h"

namespace shoestring {

// At most kBlock of the coded values: a run of the tile, or else those at `positions`.
struct Batch {
  size_t first;  // among all that are coded
  size_t count;
  Run run{};
  const size_t* positions = nullptr;
};

struct Places {
  Tile tile;
  std::vector<uint32_t> offsets{};  // in the tile, ascending; none for all
  Buffer<size_t> positions{};       // of each in the tensor
  Buffer<uint8_t> base{};           // its value at each
  Buffer<uint8_t> values{};         // the new value at each

  bool are_listed() const { return !offsets.empty(); }
  size_t count() const { return are_listed() ? offsets.size() : tile.count; }
  Changes changes() const { return {offsets.size(), positions.get(), values.get(), base.get()}; }

  template <class Visit>
  void for_each_batch(const Visit& visit) const {
    if (!are_listed()) {
      tile.for_each_run([&](const Run& run) { visit(Batch{run.offset, run.count, run}); });
      return;
    }
    for (size_t first = 0; first < offsets.size(); first += kBlock) {
      visit(Batch{first, std::min(kBlock, offsets.size() - first), {}, &positions[first]});
    }
  }

  // Each completes a list, once it has its offsets.
  void find_positions();
  void gather_base(const Reference& reference);

  // Points the reader's `goal` and `base` at those of the batch.
  void load(const Batch& batch, DType dtype, UpdateReader& reader) const;

  const void* base_of(const Reference& reference, const Batch& batch, Block& scratch) const;

  // The base's exponent at each place, or zeros if it has none.
  Bytes exponents(const Reference& reference) const;
};

// The values that differ from the base, which may be none. Nothing if they are more than `most`.
std::optional<Places> list_changes(const Update& update, const Tile& tile, size_t most);

// A list is coded band by band, as gaps that skip only values of that band.
void write_list(RangeEncoder& out, const Reference& reference, const Places& places,
                bool prefers_speed);
Places read_list(RangeDecoder& in, const Reference& reference, const Tile& tile);

}  // namespace shoestring
