#include "encode/named.h"

#include <cfloat>
#include <map>
#include <numeric>
#include <tuple>

#include "base/dtype.h"
#include "base/text.h"
#include "encode/top_k.h"
#include "policy/rule.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

bool is_coded(const TensorJob& job) {
  return job.recipe.is_named() && !job.entry.tied_to &&
         (job.survey.is_changed || job.entry.tensor.positions);
}

}  // namespace

std::vector<size_t> owners_of(std::span<const TensorJob> jobs) {
  std::vector<size_t> owners(jobs.size());
  std::iota(owners.begin(), owners.end(), 0);
  NameIndex names;
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].recipe.selection != Selection::kLike) continue;
    for (size_t j = names.size(); j < jobs.size(); ++j) names.emplace(jobs[j].entry.tensor.name, j);
    const Tensor& tensor = jobs[i].entry.tensor;
    const auto refuse = [&](const std::string& why) {
      throw Error("tensor " + quote(tensor.name) + " takes the indices of " +
                  quote(jobs[i].recipe.owner) + ", which " + why);
    };
    const auto found = names.find(jobs[i].recipe.owner);
    if (found == names.end()) refuse("is not in the packet");
    const TensorJob& owner = jobs[owners[i] = found->second];
    if (owner.recipe.selection == Selection::kLike) refuse("has none of its own");
    if (owner.entry.tensor.positions) refuse("is sparse");
    if (owner.entry.tensor.shape != tensor.shape ||
        owner.tiling.values() != jobs[i].tiling.values()) {
      refuse("is " + describe(owner.entry.tensor.dtype, owner.entry.tensor.shape) + ", not " +
             describe(tensor.dtype, tensor.shape));
    }
  }
  return owners;
}

NamedEncoder::NamedEncoder(Jobs jobs, std::vector<size_t> owners, int threads)
    : jobs_(jobs),
      owners_(std::move(owners)),
      threads_(threads),
      positions_(jobs.size()),
      variants_(jobs.size()) {
  for (size_t& owner : owners_) owner = jobs[owner]->entry.tied_to.value_or(owner);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const TensorJob& job = *jobs[i];
    const bool is_in_floats =
        job.recipe.codec_row().is_lossy || job.recipe.selection == Selection::kTopK;
    if (job.recipe.is_named() && is_in_floats && job.survey.peak > FLT_MAX) {
      throw Error("tensor " + quote(job.entry.tensor.name) + " has a difference of " +
                  describe(job.survey.peak) + ", but " + quote(job.recipe.text) +
                  " works in float32; use auto or raw");
    }
    if (const auto& indices = job.recipe.indices; indices && !job.entry.tensor.positions) {
      positions_[i] =
          std::make_shared<const Positions>(value_positions(job.entry.tensor.dtype, *indices));
    }
  }
  select_largest();
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (positions_[i] || !jobs[i]->recipe.top_k.is_upstream) continue;
    Positions every(jobs[i]->tiling.values());
    std::iota(every.begin(), every.end(), 0);
    positions_[i] = std::make_shared<const Positions>(std::move(every));
    jobs[i]->recipe.selection = Selection::kTopK;
  }
  for (size_t i = 0; i < jobs.size(); ++i) positions_[i] = positions_[owners_[i]];
  for_each_job(jobs, threads, [&](size_t i, int /*threads*/) {
    if (is_coded(*jobs[i])) reserve(i);
  });
}

Source NamedEncoder::source_of(size_t index, int threads) const {
  const TensorJob& job = *jobs_[index];
  const Positions* positions = positions_[index].get();
  const std::optional<size_t> selected =
      positions != nullptr ? std::optional(positions->size()) : std::nullopt;
  return {job.update, positions,
          layout_of(stored_part(job.entry.tensor), variants_[index], selected), job.survey.peak,
          threads};
}

void NamedEncoder::select_largest() {
  const auto select = [&](std::span<const size_t> group, int threads) {
    const Recipe& recipe = jobs_[group[0]]->recipe;
    std::vector<Source> sources;
    size_t values = 0;
    for (const size_t i : group) values += sources.emplace_back(source_of(i, threads)).layout.count;
    const bool takes_all = recipe.selection == Selection::kNonzero;
    std::vector<Positions> found =
        find_largest(sources, takes_all ? values : recipe.top_k.kept_of(values));
    for (size_t i = 0; i < group.size(); ++i) {
      if (found[i].size() == sources[i].layout.count) continue;
      positions_[group[i]] = std::make_shared<const Positions>(std::move(found[i]));
    }
  };
  const auto searches = [](const TensorJob& job) {
    const Selection selection = job.recipe.selection;
    return !job.entry.tied_to &&
           (selection == Selection::kTopK || selection == Selection::kNonzero);
  };

  std::map<std::tuple<double, CodecId, Role>, std::vector<size_t>> groups;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    const TensorJob& job = *jobs_[i];
    if (!searches(job) || !job.recipe.top_k.is_global) continue;
    groups[{job.recipe.top_k.dropped(), job.recipe.codec, job.entry.role}].push_back(i);
  }
  for (const auto& [key, group] : groups) select(group, threads_);
  for_each_job(jobs_, threads_, [&](size_t i, int threads) {
    if (searches(*jobs_[i]) && !jobs_[i]->recipe.top_k.is_global) select({&i, 1}, threads);
  });
}

void NamedEncoder::reserve(size_t index) {
  TensorJob& job = *jobs_[index];
  const Recipe& recipe = job.recipe;
  const Positions* indices =
      job.entry.tensor.positions ? job.entry.tensor.positions.get() : positions_[index].get();
  Head head{indices != nullptr ? recipe.selection : Selection::kAll};
  if (head.selection == Selection::kLike) {
    head.owner = owners_[index];
    // An owner that is as its base sends no indices.
    if (!is_coded(*jobs_[head.owner])) head.selection = Selection::kIndices;
  }
  Bytes stream;
  if (indices != nullptr && head.has_indices()) {
    head.count = indices->size();
    head.code = recipe.top_k.is_upstream ? GolombCode::nominal(recipe.top_k.dropped())
                                         : GolombCode::fitted(*indices);
    head.indices = stream = head.code.write(*indices);
  }

  variants_[index] = recipe.codec_row().value_codec().adapt(recipe.variant, job.survey.peak);
  const CodecRow& codec = codec_for(recipe, source_of(index, 1).layout);
  if (!codec.is_lossy) variants_[index] = Variant::kUsual;
  head.variant = variants_[index];
  job.entry.codec = codec.id;
  job.head = write_head(head);
  job.reserved = codec.value_codec().size(source_of(index, 1).layout);
}

void NamedEncoder::write(std::span<uint8_t* const> rooms) const {
  for_each_job(jobs_, threads_, [&](size_t i, int threads) {
    if (is_coded(*jobs_[i])) write(i, rooms[i], threads);
  });
}

void NamedEncoder::write(size_t index, uint8_t* room, int threads) const {
  const ValueCodec& codec = jobs_[index]->entry.codec_row().value_codec();
  const Source source = source_of(index, threads);
  codec.encode(source, room, room + codec.side_size(source.layout));
}

}  // namespace shoestring
