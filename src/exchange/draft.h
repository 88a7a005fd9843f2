// A tensor on its way into a packet.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "codecs/auto/forecast.h"
#include "codecs/codec.h"
#include "packet/write.h"

namespace shoestring {

// From this many values on, the encoder takes short cuts that cost a few percent of the bytes.
inline constexpr uint64_t kLargeValues = 1 << 21;

struct Draft : CodedEntry {
  Draft(Entry entry, Update update);

  // Whether a budget may cost it precision.
  bool is_negotiable() const;
  bool is_exact() const { return entry.codec == CodecId::kLossless; }

  Update update;
  Tiling tiling;

  bool was_signed = false;  // it has had negative values in earlier packets

  // From the survey:
  bool changed = false;             // it differs from the base, residual included
  double peak = 0;                  // the largest difference
  double lossless_floor = 0;        // with a budget only, as are the forecasts
  std::vector<Forecast> forecasts;  // one for each tile
};

using Drafts = std::span<Draft* const>;

uint64_t cost_of(Drafts drafts);
uint64_t values_in(Drafts drafts);

// One tile of a draft: the unit of work.
struct Part {
  Draft* draft;
  size_t index;

  Tile tile() const { return draft->tiling[index]; }
  Bytes& bytes() const { return draft->tiles[index]; }
  const Forecast& forecast() const { return draft->forecasts[index]; }
};

std::vector<Part> parts_of(Drafts drafts);

// Calls `visit` with each part's index, on threads, the largest parts first.
void for_each_part(std::span<const Part> parts, int threads,
                   const std::function<void(size_t)>& visit);

// Codes the drafts with one codec and tolerance, if together they cost at most `limit` that way.
// If not, it stops early and leaves them as they were.
bool try_codec(Drafts drafts, CodecId codec, double tolerance, uint64_t limit, int threads);

// The same with the lossless codec, which it does not even start where that is hopeless.
bool try_exact(Drafts drafts, uint64_t limit, int threads);

// Drops whatever the drafts hold, so that they cost nothing.
void clear(Drafts drafts);

}  // namespace shoestring
