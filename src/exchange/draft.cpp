#include "exchange/draft.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/resizing.h"
#include "exchange/optimizer_state.h"
#include "exchange/roles.h"

namespace shoestring {
namespace {

Draft draft_of(Entry entry, const Base* base) {
  Tensor& tensor = entry.tensor;
  Reference reference{value_type(tensor.dtype)};
  if (entry.slot) {
    Tensor twin = (*base)[*entry.slot];
    entry.has_own_name = twin.name != tensor.name;
    if (twin.shape != tensor.shape) {
      entry.whole_shape = tensor.shape;
      tensor = crop(tensor, common_shape(tensor.shape, twin.shape));
      twin = crop(twin, tensor.shape);
    }
    if (!tensor.positions) reference.base = Values(twin);
  }
  Update update{std::move(reference), Values(stored_part(tensor))};
  return {std::move(entry), std::move(update)};
}

void keep_exact(Draft& draft, const char* why) {
  draft.recipe = parse_recipe("lossless");
  draft.why_exact = why;
}

}  // namespace

Draft::Draft(Entry entry, Update update)
    : CodedEntry{std::move(entry), {}},
      update(std::move(update)),
      tiling(this->entry.tensor.dtype, stored_part(this->entry.tensor).shape) {
  tiles.resize(tiling.size());
}

bool Draft::is_negotiable() const {
  // A scalar is a count or a coefficient, and costs a few bytes.
  return recipe.codec == CodecId::kAuto && is_float(update.reference.dtype) && update.finite &&
         !entry.tensor.shape.empty();
}

bool Draft::is_vector() const {
  return std::ranges::count_if(entry.tensor.shape, [](uint64_t length) { return length > 1; }) <= 1;
}

double Draft::root_mean_square() const {
  if (peak == 0) return 0;
  double sum = 0;  // The sample may have missed the peak, which counts 1.
  for (const Forecast& forecast : forecasts) sum += forecast.error(HUGE_VAL, peak);
  return peak * std::sqrt(std::min(std::max(sum, 1.0) / static_cast<double>(tiling.values()), 1.0));
}

Draft Draft::uncoded() const {
  Draft copy(entry, update);
  copy.entry.codec = CodecId::kAuto;
  copy.update.reference.product = nullptr;
  copy.was_signed = was_signed;
  copy.uses = uses;
  copy.scale = scale;
  copy.coarsest_step = coarsest_step;
  copy.changed = changed;
  copy.peak = peak;
  copy.lossless_floor = lossless_floor;
  copy.forecasts = forecasts;
  return copy;
}

void Draft::drop_factors() {
  release(factors);
  update.reference.product = nullptr;
  remainders.clear();
}

std::vector<Draft> draft_all(const Tensors& tensors, const Base* base, const Roles& roles,
                             const Policy& policy, Strangers strangers) {
  const size_t count = tensors.items.size();
  const bool is_checkpoint = strangers != Strangers::kRefused;
  const auto twins =
      base ? find_twins(tensors, *base, strangers) : std::vector<std::optional<size_t>>(count);
  const std::vector<Role> assigned = assign_roles(roles, tensors, base);
  std::vector<Draft> drafts;
  drafts.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = tensors.items[i];
    Entry entry{.tensor = tensor, .slot = twins[i], .role = assigned[i]};
    StateKind state = is_checkpoint ? classify_state(tensor.name) : StateKind::kNone;
    // A role of the caller's frees other state to be coded as weights are, but never a moment.
    const bool has_role = is_given(roles, tensor.name);
    if (has_role && !is_moment(state)) state = StateKind::kNone;
    if (state != StateKind::kNone && !has_role) entry.role = Role::kOptimizer;
    const Recipe recipe = recipe_for(policy, entry, i, /*is_delicate=*/state != StateKind::kNone);
    // A selection's indices count the elements of the whole tensor.
    if (entry.slot && recipe.is_named() && (*base)[*entry.slot].shape != tensor.shape)
      entry.slot = std::nullopt;

    Draft& draft = drafts.emplace_back(draft_of(std::move(entry), base));
    draft.recipe = recipe;
    if (is_extra_state(tensor.name) && !tensor.positions) {
      keep_exact(draft, "is a layer's extra state");
    } else if (recipe.codec == CodecId::kAuto && base && !draft.entry.slot) {
      keep_exact(draft, "has no twin in the base");
    } else if (recipe.codec == CodecId::kAuto && state == StateKind::kOther) {
      keep_exact(draft, "is an optimizer's state of an unknown kind, and was given no role");
    }
    if (draft.entry.tensor.size() == tensor.size()) continue;
    Entry rim{.tensor = cut_rim(tensor, draft.entry.tensor.shape), .role = draft.entry.role};
    rim.is_rim = true;
    keep_exact(drafts.emplace_back(draft_of(std::move(rim), nullptr)),
               "has rows or columns that the base lacks");
  }
  return drafts;
}

uint64_t cost_of(Drafts drafts) {
  uint64_t cost = 0;
  for (const Draft* draft : drafts) cost += cost_of(*draft);
  return cost;
}

uint64_t values_in(Drafts drafts) {
  uint64_t values = 0;
  for (const Draft* draft : drafts) values += draft->tiling.values();
  return values;
}

std::vector<Drafts> cut_into_batches(Drafts drafts, uint64_t limit) {
  // Subspaces take up to 4/3 of a byte for each value, and a search holds its bytes up to three
  // times.
  constexpr double kMostValues = 96 << 20;
  constexpr double kMostBytes = 48 << 20;
  const auto values = static_cast<double>(values_in(drafts));
  const double most = std::min(kMostValues, values * kMostBytes / (static_cast<double>(limit) + 1));
  std::vector<Drafts> batches;
  size_t first = 0;
  double taken = 0;
  for (size_t i = 0; i < drafts.size(); ++i) {
    const auto own = static_cast<double>(drafts[i]->tiling.values());
    if (i > first && taken + own > std::max<double>(most, 2 * kLargeValues)) {
      batches.push_back(drafts.subspan(first, i - first));
      first = i;
      taken = 0;
    }
    taken += own;
  }
  if (!drafts.empty()) batches.push_back(drafts.subspan(first));
  return batches;
}

std::vector<Part> parts_of(Drafts drafts) {
  std::vector<Part> parts;
  for (Draft* draft : drafts) {
    for (size_t index = 0; index < draft->tiling.size(); ++index) parts.push_back({draft, index});
  }
  return parts;
}

void for_each_part(std::span<const Part> parts, int threads,
                   const std::function<void(size_t)>& visit) {
  std::vector<std::pair<size_t, size_t>> sizes;
  uint64_t values = 0;
  for (const Part& part : parts) {
    sizes.emplace_back(part.tile().count, sizes.size());
    values += sizes.back().first;
  }
  threads = threads_for(values, threads);
  if (threads > 1) std::ranges::sort(sizes, std::greater());
  parallel_for(sizes.size(), threads, [&](size_t i) { visit(sizes[i].second); });
}

void for_each_draft(Drafts drafts, int threads, const std::function<void(size_t, int)>& visit) {
  const uint64_t values = values_in(drafts);
  threads = threads_for(values, threads);
  const auto size = [&](size_t i) { return drafts[i]->tiling.values(); };
  std::vector<size_t> small;
  for (size_t i = 0; i < drafts.size(); ++i) {
    if (size(i) > values / 2 / static_cast<size_t>(threads)) {
      visit(i, threads);
    } else {
      small.push_back(i);
    }
  }
  std::ranges::sort(small, std::greater(), size);
  parallel_for(small.size(), threads, [&](size_t i) { visit(small[i], 1); });
}

bool try_codec(Drafts drafts, CodecId codec, double tolerance, uint64_t limit, int threads) {
  return try_codec(
      drafts, codec, [=](const Draft& /*draft*/) { return tolerance; }, limit, threads);
}

bool try_codec(Drafts drafts, CodecId codec, const std::function<double(const Draft&)>& tolerance,
               uint64_t limit, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  std::vector<Bytes> others(parts.size());
  std::atomic<uint64_t> spent = 0;
  for_each_part(parts, threads, [&](size_t i) {
    if (spent > limit) return;
    const Draft& draft = *parts[i].draft;
    others[i] = find_codec(codec).codec().encode(draft.update, parts[i].tile(), tolerance(draft));
    spent += others[i].size();
  });
  const auto swap_tiles = [&] {
    for (size_t i = 0; i < parts.size(); ++i) std::swap(parts[i].bytes(), others[i]);
  };

  swap_tiles();
  uint64_t cost = 0;
  for (const Draft* draft : drafts) cost += cost_of(draft->tiles);
  const bool fits = cost <= limit;
  if (!fits) swap_tiles();
  for (Bytes& unused : others) release(unused);
  if (!fits) return false;
  for (Draft* draft : drafts) {
    draft->entry.codec = codec;
    draft->drop_factors();
  }
  return true;
}

bool may_fit_exactly(Drafts drafts, uint64_t limit) {
  constexpr double kMargin = 1.1;
  double floor = 0;
  for (const Draft* draft : drafts) floor += draft->lossless_floor;
  return floor <= kMargin * static_cast<double>(limit);
}

bool try_exact(Drafts drafts, uint64_t limit, int threads) {
  return may_fit_exactly(drafts, limit) && try_codec(drafts, CodecId::kLossless, 1, limit, threads);
}

void code_exactly(Drafts drafts, int threads) {
  try_codec(drafts, CodecId::kLossless, 1, UINT64_MAX, threads);
  for (Draft* draft : drafts) {
    Bytes head = write_head({});
    const size_t size = size_of(draft->update.reference.dtype);
    const size_t raw_size = head.size() + (draft->tiling.values() * size);
    if (cost_of(*draft) < raw_size + varint_size(raw_size)) continue;
    for (Bytes& tile : draft->tiles) release(tile);
    head.reserve(raw_size);
    UpdateReader reader(draft->update);
    for (size_t first = 0; first < draft->tiling.values(); first += kBlock) {
      const size_t count = std::min(kBlock, draft->tiling.values() - first);
      reader.read({first, first, count});
      const auto* values = static_cast<const uint8_t*>(reader.goal);
      head.insert(head.end(), values, values + (count * size));
    }
    draft->entry.codec = CodecId::kRaw;
    draft->head = std::move(head);
  }
}

void clear(Drafts drafts) {
  for (Draft* draft : drafts) {
    draft->entry.codec = CodecId::kAuto;
    draft->drop_factors();
    for (Bytes& tile : draft->tiles) release(tile);
  }
}

}  // namespace shoestring
