// A tensor on its way into a packet.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/auto/forecast.h"
#include "codecs/codec.h"
#include "exchange/policy/rule.h"
#include "exchange/twins.h"
#include "packet/write.h"

namespace shoestring {

// From this many values on, the encoder takes short cuts that cost a few percent of the bytes.
inline constexpr uint64_t kLargeValues = 1 << 21;

struct Draft : CodedEntry {
  Draft(Entry entry, Update update);

  // Whether a budget may cost it precision.
  bool is_negotiable() const;
  bool is_exact() const { return entry.codec == CodecId::kLossless; }
  // Whether at most one of its axes is longer than 1.
  bool is_vector() const;
  // Of its differences, roughly, once it has forecasts.
  double root_mean_square() const;

  // A copy without factors or tiles.
  Draft uncoded() const;
  void drop_factors();

  Update update;
  Recipe recipe;
  Tiling tiling;  // of the values that it stores

  // If only the budget's rules keep it exact, why they do.
  const char* why_exact = nullptr;

  bool has_feedback = false;
  bool was_signed = false;  // it has had negative values in earlier packets

  double uses = 1;                  // by itself and the entries that are tied to it
  double scale = 1;                 // its error counts in this unit, so its step is in proportion
  double coarsest_step = HUGE_VAL;  // that a search may give its tiles, if that fits at all

  // From the survey:
  bool changed = false;              // it differs from the base, residual included
  double peak = 0;                   // the largest difference
  double lossless_floor = 0;         // with a budget only, as are the forecasts
  std::vector<Forecast> forecasts;   // one for each tile
  std::vector<Forecast> remainders;  // the same for what its factors leave, once that is surveyed
};

// One for each of `tensors`, which comes from `checked`. If strangers are admitted, there is also
// one for each rim, and an optimizer's state is told by its names. Throws WrongBase and Error.
std::vector<Draft> draft_all(const Tensors& tensors, const Base* base, const Roles& roles,
                             const Policy& policy, Strangers strangers = Strangers::kRefused);

using Drafts = std::span<Draft* const>;

uint64_t cost_of(Drafts drafts);
uint64_t values_in(Drafts drafts);

// Runs of drafts that are coded together, to about `limit` bytes in all, so that memory does not
// grow with their number. A larger draft is alone.
std::vector<Drafts> cut_into_batches(Drafts drafts, uint64_t limit);

// One tile of a draft: the unit of work.
struct Part {
  Draft* draft;
  size_t index;

  Tile tile() const { return draft->tiling[index]; }
  Bytes& bytes() const { return draft->tiles[index]; }
  // What is left to code is seldom larger than this, and never if there are no factors.
  double peak() const { return std::max(draft->forecasts[index].peak(), forecast().peak()); }
  const Forecast& forecast() const {
    return (draft->remainders.empty() ? draft->forecasts : draft->remainders)[index];
  }
};

std::vector<Part> parts_of(Drafts drafts);

// Calls `visit` with each part's index, on threads, the largest parts first.
void for_each_part(std::span<const Part> parts, int threads,
                   const std::function<void(size_t)>& visit);

// Calls `visit(index, threads)` for each draft. Threads share a large one, and take small ones
// whole.
void for_each_draft(Drafts drafts, int threads, const std::function<void(size_t, int)>& visit);

// Codes the drafts with one codec and tolerance, if together they cost at most `limit` that way.
// If not, it stops early and leaves them as they were.
bool try_codec(Drafts drafts, CodecId codec, double tolerance, uint64_t limit, int threads);
// The same with a tolerance for each.
bool try_codec(Drafts drafts, CodecId codec, const std::function<double(const Draft&)>& tolerance,
               uint64_t limit, int threads);

// False only where the survey shows that it is hopeless.
bool may_fit_exactly(Drafts drafts, uint64_t limit);

// As `try_codec` with the lossless codec, which it does not even start where that is hopeless.
bool try_exact(Drafts drafts, uint64_t limit, int threads);

// Codes the drafts losslessly, each in no more than its own bytes and one.
void code_exactly(Drafts drafts, int threads);

// Drops whatever the drafts hold, so that they cost nothing.
void clear(Drafts drafts);

}  // namespace shoestring
