#include <algorithm>
#include <bit>

#include "base/dtype.h"
#include "budget/job.h"
#include "encode/make_jobs.h"
#include "encode/named.h"
#include "policy/rule.h"
#include "shoestring/policy.h"

namespace shoestring {
namespace {

// The most that the indices of `kept` among `count` can take.
uint64_t most_index_bytes(const Recipe& recipe, uint64_t kept, uint64_t count) {
  if (recipe.indices)
    return divide_up(GolombCode::fitted(*recipe.indices).bits(*recipe.indices), 8);
  const auto bits = [&](int shift) {
    return (kept * static_cast<uint64_t>(shift + 1)) + (count >> shift);
  };
  if (recipe.top_k.is_upstream)
    return divide_up(bits(GolombCode::nominal(recipe.top_k.dropped()).shift), 8);
  uint64_t least = bits(0);
  for (int shift = 1; count >> shift != 0; ++shift) least = std::min(least, bits(shift));
  return divide_up(least, 8);
}

std::optional<size_t> kept_by(const TensorJob& job) {
  const Recipe& recipe = job.recipe;
  if (recipe.indices) return count_values(job.entry.tensor.dtype, {recipe.indices->size()});
  if (recipe.selection == Selection::kTopK) return recipe.top_k.kept_of(job.tiling.values());
  if (recipe.top_k.is_upstream) return job.tiling.values();
  return std::nullopt;
}

void reserve(TensorJob& job, const TensorJob& owner) {
  const Recipe& recipe = job.recipe;
  const Tensor& tensor = job.entry.tensor;
  if (!recipe.is_named() || recipe.selection == Selection::kNonzero) {
    job.reserved = 1 + tensor.nbytes();
    return;
  }
  const std::optional<size_t> kept = kept_by(owner);
  const Layout layout = layout_of(tensor, recipe.variant, kept);
  const CodecRow& codec = codec_for(recipe, layout);
  job.entry.codec = codec.id;
  job.reserved = 1 + codec.value_codec().size(layout);
  if (&owner != &job) {
    job.reserved += kept ? varint_size(UINT32_MAX) : 0;
  } else if (kept) {
    const uint64_t indices =
        most_index_bytes(recipe, layout.count, count_values(tensor.dtype, tensor.shape));
    job.reserved += varint_size(layout.count) + 1 + varint_size(indices) + indices;
  }
}

}  // namespace

uint64_t Policy::estimate(const Tensors& tensors, const BaseRef& base, const Roles& roles) const {
  const Tensors named = checked(tensors);
  const auto opened = open_base(base, 1);
  check_keys(*this, [&] { return nameable(named, opened.get()); });
  std::vector<TensorJob> jobs = make_jobs(named, opened.get(), roles, *this);
  const std::vector<size_t> owners = owners_of(jobs);
  std::vector<CodedEntry*> entries;
  for (TensorJob& job : jobs) {
    if (job.tiling.values() != 0 || job.entry.tensor.positions)
      reserve(job, jobs[owners[entries.size()]]);
    entries.push_back(&job);
  }
  return packet_size(header_for(named, opened.get()), entries);
}

}  // namespace shoestring
