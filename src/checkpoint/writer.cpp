#include <algorithm>
#include <array>
#include <stdexcept>

#include "base/parallel.h"
#include "budget/magnitudes.h"
#include "checkpoint/budget.h"
#include "encode/packer.h"
#include "packet/blobs.h"
#include "packet/fields.h"
#include "policy/rule.h"
#include "shoestring/checkpoint.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Small files count under a tight cap, and the first few are worth zstd's slowest level.
constexpr uint64_t kLongestAtBestLevel = 64 << 10;
constexpr uint64_t kBytesAtBestLevel = 128 << 10;

// The model or its companions, from tensors to jobs.
struct Section {
  Section(Tensors named, const Tensors* given_base, PackOptions own_options,
          MissingFromBase missing)
      : tensors(std::move(named)),
        options(std::move(own_options)),
        base(open_base(given_base, options.threads)),
        packer(make_jobs(tensors, base.get(), options.roles, options.policy, missing), {}, {},
               options),
        header(header_for(tensors, base.get())) {
    header.is_in_checkpoint = true;
  }

  void add_outline() {
    for (size_t slot = 0; base && slot < base->size(); ++slot) {
      header.outline.push_back({(*base)[slot], static_cast<uint16_t>(base->digest(slot))});
    }
  }

  Tensors tensors;
  PackOptions options;
  std::shared_ptr<const IndexedBase> base;
  Packer packer;
  Header header;
};

// The options for the model and for the companions. Each takes the roles of its own names, and the
// model those that nobody has, to refuse them.
std::array<PackOptions, 2> split_roles(const PackOptions& options, const Tensors& companions) {
  std::array<PackOptions, 2> split = {options, options};
  if (std::holds_alternative<Role>(options.roles)) return split;
  auto& own = split[1].roles.emplace<0>();
  for (const Tensor& tensor : companions.items)
    own.insert(std::get<0>(split[0].roles).extract(tensor.name));
  return split;
}

template <class T>
std::vector<T> joined(std::span<const T> first, std::span<const T> second) {
  std::vector<T> both(first.begin(), first.end());
  both.insert(both.end(), second.begin(), second.end());
  return both;
}

}  // namespace

struct CheckpointWriter::State {
  State(PacketWriter write, const PackOptions& options)
      : options(options), heap(std::move(write), options.threads) {}

  Bytes table(const Section& model, const Section& companions) const {
    ByteWriter out;
    write_section(out, model.header, model.packer.entries());
    write_section(out, companions.header, companions.packer.entries());
    out.varint(blobs.size());
    for (const auto& [size, coded] : blobs) {
      out.varint(size);
      out.varint(coded);
    }
    return out.take();
  }

  // All that is exact has been written. `other_bytes` are those of blobs and the manifest.
  void meet_cap(uint64_t cap, Section& model, Section& companions, Jobs budgeted,
                uint64_t other_bytes) {
    const auto size = [&] { return heap.size_with(table(model, companions).size()); };
    const uint64_t bare = size();
    // An outline only serves to explain a wrong base, and so gets a hundredth at most.
    model.add_outline();
    companions.add_outline();
    const uint64_t room = cap - std::min(cap, bare);
    if (size() - bare > room / 100) model.header.outline = companions.header.outline = {};

    const auto write_within = [&](uint64_t limit) {
      return write_under_cap(heap, budgeted, std::min(limit, uint64_t{1} << 62), options.effort,
                             options.threads);
    };
    std::optional<uint64_t> lacking = write_within(cap - std::min(cap, size()));
    if (lacking && *lacking <= room) {
      model.header.outline = companions.header.outline = {};
      lacking = write_within(room);
    }
    if (lacking && *lacking > bare) throw_too_small_for_magnitudes(cap, bare, *lacking, budgeted);
    if (lacking || bare > cap) {
      throw_too_small(cap, bare + lacking.value_or(0), other_bytes,
                      joined(model.packer.all(), companions.packer.all()));
    }
    if (size() > cap) throw std::logic_error("a packet outgrew its cap");
  }

  PackOptions options;
  Heap heap;
  std::vector<std::pair<uint64_t, uint64_t>> blobs;  // their sizes, and those of their codes
  uint64_t best_level_bytes_left = kBytesAtBestLevel;
  bool is_finished = false;
};

CheckpointWriter::CheckpointWriter(PacketWriter write, const PackOptions& options) {
  check_options(options);
  state_ = std::make_unique<State>(std::move(write), options);
}
CheckpointWriter::CheckpointWriter(CheckpointWriter&&) noexcept = default;
CheckpointWriter& CheckpointWriter::operator=(CheckpointWriter&&) noexcept = default;
CheckpointWriter::~CheckpointWriter() = default;

void CheckpointWriter::add_blob(std::span<const ByteSpan> pieces, ByteSpan reference) {
  State& state = *state_;
  if (state.is_finished) throw Error("this CheckpointWriter has finished");
  uint64_t size = 0;
  for (const ByteSpan piece : pieces) size += piece.size();
  const bool uses_best_level = size <= std::min(kLongestAtBestLevel, state.best_level_bytes_left) &&
                               reference.size() <= kLongestAtBestLevel;
  if (uses_best_level) state.best_level_bytes_left -= size;
  const uint64_t before = state.heap.size();
  encode_blob(pieces, reference, uses_best_level, state.options.threads,
              [&](ByteSpan bytes) { state.heap.write(bytes); });
  state.blobs.emplace_back(size, state.heap.size() - before);
}

CheckpointWriter::Twins CheckpointWriter::finish(ByteSpan manifest, const CheckpointTensors& model,
                                                 const CheckpointTensors& companions,
                                                 const Extras& extras) {
  State& state = *state_;
  if (std::exchange(state.is_finished, true)) throw Error("this CheckpointWriter has finished");
  const DefaultFloatMode mode;
  ByteWriter trial;
  write_extras(trial, extras);  // They come last, and a bad one should not wait for that.
  Tensors named = checked(companions.tensors);
  const auto [first_options, second_options] = split_roles(state.options, named);
  Section first(checked(model.tensors), model.base, first_options, MissingFromBase::kAdmitted);
  Section second(std::move(named), companions.base, second_options, MissingFromBase::kSuspected);
  check_keys(state.options.policy, [&] {
    return joined<Tensor>(nameable(first.tensors, first.base.get()),
                          nameable(second.tensors, second.base.get()));
  });
  first.header.extras = extras;
  first.header.manifest = manifest;
  first.header.result = model.result_fingerprint;

  Heap& heap = state.heap;
  const uint64_t other_bytes = heap.size() + manifest.size();
  for (const Section* section : {&first, &second})
    heap.write_named(section->packer.select_named(), section->packer.all());
  const Packer::Unnamed own = first.packer.unnamed();
  const Packer::Unnamed more = second.packer.unnamed();
  heap.start_wave();
  heap.write_exactly(joined<TensorJob*>(own.exact, more.exact));

  const std::vector<TensorJob*> budgeted = joined<TensorJob*>(own.budgeted, more.budgeted);
  const std::vector<Tensor> all = joined<Tensor>(first.tensors.items, second.tensors.items);
  const PackOptions& options = state.options;
  if (const std::optional<uint64_t> cap = Budget(options).cap(all)) {
    state.meet_cap(*cap, first, second, budgeted, other_bytes);
  } else {
    if (options.snr) write_above_snr(heap, budgeted, *options.snr, options.effort, options.threads);
    first.add_outline();
    second.add_outline();
  }
  heap.close(state.table(first, second), all.size());

  Twins twins;
  for (const Section* section : {&first, &second}) {
    for (const TensorJob& job : section->packer.jobs()) {
      const std::optional<size_t> slot = job.entry.slot;
      if (job.entry.is_rim) continue;
      twins.push_back(slot ? std::optional((*section->base)[*slot].name) : std::nullopt);
    }
  }
  return twins;
}

void pack_checkpoint(const PacketWriter& write, ByteSpan manifest, const Tensors& tensors,
                     const Tensors* base, const PackOptions& options, const Extras& extras) {
  CheckpointWriter(write, options).finish(manifest, {tensors, base}, {}, extras);
}

}  // namespace shoestring
