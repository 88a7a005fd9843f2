#include "decode/overwrite.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/dtype.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Each entry's tensor, or an empty one where nothing is to be written.
std::vector<Tensor> find_targets(const Decoder& decoder, const IndexedBase& target) {
  const Packet& packet = decoder.packet();
  if (!packet.header.base) target.check_form(packet.header.is_list);
  std::vector<Tensor> targets(packet.entries.size(), Tensor{.shape = {0}});
  std::vector<size_t> unmatched;
  std::vector<bool> is_written(targets.size());  // by the entry that has the payload
  for (size_t i = 0; i < targets.size(); ++i) {
    const ReadEntry& entry = packet.entries[i];
    const Tensor whole = entry.whole();
    if (entry.whole_shape && entry.slot)
      throw WrongBase(describe_mismatch(whole, target[*entry.slot], "in the base") +
                      "; use unpack");
    if (entry.repeats) {
      check_repeat(packet, i);
    } else if (is_extra_state(whole.name)) {
      if (target.has_twin(whole) && whole.dtype != DType::kOpaque)
        targets[i] = target[target.match(whole)];
    } else if (entry.slot || target.find(whole.name)) {
      targets[i] = target[entry.slot ? *entry.slot : target.match(whole)];
      is_written[entry.tied_to.value_or(i)] = true;
    } else {
      unmatched.push_back(i);
    }
  }
  // A saved model has one name for tied tensors. `match` refuses any other name that it lacks.
  for (std::set<size_t> ties; const size_t i : unmatched) {
    const Tensor& tensor = packet.entries[i].tensor;
    const size_t source = packet.entries[i].tied_to.value_or(i);
    if (!is_written[source] || tensor.size() == 0) target.match(tensor);
    if (ties.insert(source).second && looks_constant(decoder.decode_entry(i))) target.match(tensor);
  }
  return targets;
}

enum class Way : uint8_t { kSkipped, kInPlace, kAliased };

std::vector<Way> choose_ways(const Packet& packet, std::span<const Tensor> targets) {
  std::vector<Way> ways(targets.size(), Way::kSkipped);
  WriteProbe probe;
  for (const std::vector<size_t>& group : group_by_memory(targets)) {
    if (std::ranges::all_of(group, [&](size_t i) { return is_unchanged(packet.entries[i]); }))
      continue;
    for (const size_t i : group) check_writable(probe, targets[i]);
    const size_t first = group[0];
    const bool is_plain = std::ranges::all_of(group, [&](size_t i) {
      return is_same_view(targets[first], targets[i]) && are_alike(packet, first, i);
    });
    if (is_plain && !may_overlap_itself(targets[first])) {
      ways[first] = Way::kInPlace;
    } else {
      for (const size_t i : group) ways[i] = Way::kAliased;
    }
  }
  return ways;
}

}  // namespace

void check_writable(WriteProbe& probe, const Tensor& tensor) {
  const auto* first = static_cast<const uint8_t*>(tensor.data);
  const uint8_t* last = first + tensor.nbytes() - 1;
  if (!tensor.strides.empty()) {
    last = first;
    const auto size = static_cast<int64_t>(size_of(tensor.dtype));
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
      last += static_cast<int64_t>(tensor.shape[axis] - 1) * tensor.strides[axis] * size;
  }
  if (probe.can_write(first, last)) return;
  throw Unsupported("tensor " + quote(tensor.name) +
                    " is in read-only memory; give a writable copy, or use unpack");
}

Overwrite::Overwrite(const Decoder& decoder, const IndexedBase& target, const KnownChanges& known)
    : threads_(decoder.threads()), targets_(find_targets(decoder, target)) {
  const std::vector<Way> ways = choose_ways(decoder.packet(), targets_);
  all_ = decoder.open_tiles(SparseTiles::kDense);
  std::vector<CodedTile> aliased;
  std::vector<CodedTile> unchecked;
  std::vector<KeptChanges> unchecked_changes;
  for (const CodedTile& coded : all_) {
    if (ways[coded.entry] == Way::kAliased) aliased.push_back(coded);
    if (ways[coded.entry] != Way::kInPlace) continue;
    KeptChanges changes = known ? known(coded) : std::nullopt;
    (changes ? unchecked : in_place_).push_back(coded);
    if (changes) unchecked_changes.push_back(std::move(changes));
  }
  uint64_t nbytes = 0;
  for (const Tensor& tensor : targets_) nbytes += tensor.nbytes();
  arena_.reset((nbytes / 12) + std::min<uint64_t>(4 * nbytes, 4 << 20));
  kept_ = check_tiles(decoder, in_place_, Use::kOverwrite, arena_);
  std::ranges::move(unchecked, std::back_inserter(in_place_));
  std::ranges::move(unchecked_changes, std::back_inserter(kept_));
  has_changed_.resize(in_place_.size());
  writers_ = find_first_views(targets_);
  aliased_ = AliasedTensors(decoder, aliased, targets_);
}

void Overwrite::write(Commit& commit) {
  commit.run([&] { aliased_.write(); });
  commit.for_each(in_place_.size(), threads_for(values_in(in_place_), threads_), [&](size_t i) {
    const CodedTile& coded = in_place_[i];
    const WritableValues target(targets_[coded.entry]);
    if (const KeptChanges& kept = kept_[i]; kept && coded.reference->base.present()) {
      for (const Changes& changes : *kept) {
        if (changes.count > 0) has_changed_[i] = 1;
        target.scatter(changes.positions, changes.count, changes.values);
      }
      return;
    }
    const DecodedTile decoded = coded.decode();
    Block scratch;
    const size_t size = size_of(coded.reference->dtype);
    coded.tile.for_each_run([&](const Run& run) {
      if (has_changed_[i] == 0) {
        const void* before = target.read(run.position, run.count, scratch);
        if (std::memcmp(before, decoded[run], run.count * size) != 0) has_changed_[i] = 1;
      }
      target.write(run.position, run.count, decoded[run]);
    });
  });
}

std::vector<std::string> Overwrite::changed() const {
  std::vector<bool> is_changed(targets_.size());
  for (size_t i = 0; i < in_place_.size(); ++i) {
    if (has_changed_[i] != 0) is_changed[in_place_[i].entry] = true;
  }
  const std::set<std::string> aliased = aliased_.changed();
  std::vector<std::string> names;
  for (size_t i = 0; i < targets_.size(); ++i) {
    if (is_changed[writers_[i]] || aliased.contains(targets_[i].name))
      names.push_back(targets_[i].name);
  }
  return names;
}

}  // namespace shoestring
