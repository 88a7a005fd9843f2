#include "exchange/apply.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>

#include "base/dtype.h"
#include "base/interrupt.h"
#include "base/memory.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/text.h"
#include "codecs/decode.h"
#include "packet/bind.h"
#include "packet/limits.h"
#include "packet/tiles.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

// Decodes a tile and writes nothing. It remembers scattered changes while there is room, which
// spares a sparse patch the second decoding.
class Rehearsal final : public Sink {
 public:
  void run(const ReadEntry& entry, const CodedTile& coded, std::atomic<int64_t>& room) {
    size_ = size_of(entry.reference.dtype);
    decode_tile(entry.codec, coded.bytes, entry.reference, coded.tile, *this);
    const auto held = static_cast<int64_t>(values_.size() + (positions_.size() * sizeof(size_t)));
    is_remembered_ = is_scattered_ && entry.reference.base.present() &&
                     (held == 0 || room.fetch_sub(held) >= held);
    if (!is_remembered_) {
      positions_.clear();
      values_.clear();
    }
    positions_.shrink_to_fit();
    values_.shrink_to_fit();
  }

  void perform(const ReadEntry& entry, const CodedTile& coded, const WritableValues& target) const {
    if (is_remembered_) {
      target.scatter(positions_.data(), positions_.size(), values_.data());
      return;
    }
    const DecodedTile decoded(entry.codec, coded.bytes, entry.reference, coded.tile);
    coded.tile.for_each_run(
        [&](const Run& run) { target.write(run.position, run.count, decoded[run]); });
  }

  void put(const Run& /*run*/, const void* /*values*/) override {}
  void keep_base() override { is_scattered_ = true; }
  void change(const Changes& changes) override {
    const auto* values = static_cast<const uint8_t*>(changes.values);
    positions_.insert(positions_.end(), changes.positions, changes.positions + changes.count);
    values_.insert(values_.end(), values, values + (changes.count * size_));
  }

 private:
  size_t size_ = 0;
  bool is_scattered_ = false;  // rather than in runs
  bool is_remembered_ = false;
  std::vector<size_t> positions_;
  Bytes values_;
};

// torch does not know that a tensor lies in a read-only map, so the system is asked.
void check_writable(const Tensor& tensor) {
  if (tensor.nbytes() != 0 && is_read_only(tensor.data)) {
    throw Unsupported("tensor " + quote(tensor.name) +
                      " is in read-only memory; give a writable copy, or use unpack");
  }
}

void overwrite(const Tensors& targets, const Tensors& sources) {
  for (size_t i = 0; i < targets.items.size(); ++i) {
    const Tensor& target = targets.items[i];
    WritableValues(target).write(0, count_values(target.dtype, target.shape),
                                 sources.items[i].data);
  }
}

// Tensors that overlap in some other way than as plain ties are decoded apart, written, and read
// back. That shows whether the packet gives their memory one value.
void write_tangled(const Packet& packet, std::span<const CodedTile> tiles,
                   std::span<const Tensor> targets, int threads) {
  Tensors tangled;
  std::vector<size_t> places(targets.size());
  for (const CodedTile& coded : tiles) {
    if (coded.index != 0) continue;
    places[coded.entry] = tangled.items.size();
    tangled.items.push_back(targets[coded.entry]);
  }
  const Tensors wanted = allocate_tensors(tangled);
  for_each_tile(packet, tiles, threads, [&](size_t i) {
    const ReadEntry& entry = packet.entries[tiles[i].entry];
    decode_into(entry.codec, tiles[i].bytes, entry.reference, tiles[i].tile,
                writable(wanted.items[places[tiles[i].entry]]));
  });
  const Tensors before = copy_of(tangled);
  overwrite(tangled, wanted);
  for (size_t i = 0; i < tangled.items.size(); ++i) {
    if (are_equal(Values(tangled.items[i]), Values(wanted.items[i]),
                  count_values(wanted.items[i].dtype, wanted.items[i].shape))) {
      continue;
    }
    overwrite(tangled, before);
    throw Error("tensor " + quote(tangled.items[i].name) +
                " shares memory to which the packet gives two different values; tie the same "
                "tensors on both ends, or use unpack");
  }
}

// Each entry's tensor, or an empty one where nothing is to be written.
std::vector<Tensor> find_targets(const Packet& packet, const Base& target) {
  if (!packet.header.base) target.check_form(packet.header.is_list);
  std::vector<Tensor> targets(packet.entries.size(), Tensor{.shape = {0}});
  std::vector<size_t> homeless;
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
      homeless.push_back(i);
    }
  }
  // A saved model has one name for tied tensors. `match` refuses any other name that it lacks.
  for (std::set<size_t> ties; const size_t i : homeless) {
    const Tensor& tensor = packet.entries[i].tensor;
    const size_t source = packet.entries[i].tied_to.value_or(i);
    if (!is_written[source] || tensor.size() == 0) target.match(tensor);
    if (ties.insert(source).second && looks_constant(decode_entry(packet, i, 1)))
      target.match(tensor);
  }
  return targets;
}

}  // namespace

void apply_packet(Packet& packet, const Base& target, int threads) {
  const std::vector<Tensor> targets = find_targets(packet, target);
  int64_t nbytes = 0;
  for (const Tensor& tensor : targets) nbytes += static_cast<int64_t>(tensor.nbytes());

  enum class Way : uint8_t { kSkipped, kInPlace, kTangled };
  std::vector<Way> ways(targets.size(), Way::kSkipped);
  for (const std::vector<size_t>& group : group_by_memory(targets)) {
    if (std::ranges::all_of(group, [&](size_t i) { return is_unchanged(packet.entries[i]); }))
      continue;
    for (const size_t i : group) check_writable(targets[i]);
    const size_t first = group[0];
    const bool is_plain = std::ranges::all_of(group, [&](size_t i) {
      return is_same_view(targets[first], targets[i]) && are_alike(packet, first, i);
    });
    if (is_plain && !may_overlap_itself(targets[first])) {
      ways[first] = Way::kInPlace;
    } else {
      for (const size_t i : group) ways[i] = Way::kTangled;
    }
  }
  std::vector<CodedTile> tiles;
  std::vector<CodedTile> tangled;
  for (const CodedTile& coded : open_tiles(packet, SparseTiles::kDense, threads)) {
    if (ways[coded.entry] == Way::kInPlace) tiles.push_back(coded);
    if (ways[coded.entry] == Way::kTangled) tangled.push_back(coded);
  }

  std::vector<Rehearsal> rehearsals(tiles.size());
  std::atomic<int64_t> room = (nbytes / 12) + (4 << 20);
  for_each_tile(packet, tiles, threads, [&](size_t i) {
    rehearsals[i].run(packet.entries[tiles[i].entry], tiles[i], room);
  });
  const Uninterrupted to_the_end;
  write_tangled(packet, tangled, targets, threads);
  for_each_tile(packet, tiles, threads, [&](size_t i) {
    const size_t entry = tiles[i].entry;
    rehearsals[i].perform(packet.entries[entry], tiles[i], WritableValues(targets[entry]));
  });
}

Tensors apply(ByteSpan packet, const Tensors& tensors, int threads) {
  Packet read = read_packet(packet);
  const auto target = open_base(&tensors, threads);
  bind_base(read, target.get());
  Tensors extra_state;
  double nbytes = 0;
  for (size_t i = 0; i < read.entries.size(); ++i) {
    const Tensor& tensor = read.entries[i].tensor;
    if (!is_extra_state(tensor.name) || read.entries[i].whole_shape) continue;
    check_decoded_size(nbytes += static_cast<double>(tensor.nbytes()),
                       UnpackOptions().max_decoded_bytes);
    check_decoding_work({{}, {read.entries[i]}}, 0);
    Tensor& value = extra_state.items.emplace_back(decode_entry(read, i, threads));
    if (const auto slot = target->find(value.name)) value.name = (*target)[*slot].name;
  }
  apply_packet(read, *target, threads);
  return extra_state;
}

}  // namespace shoestring
