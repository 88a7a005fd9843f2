#include "decode/apply.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>

#include "base/dtype.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/text.h"
#include "base/write_probe.h"
#include "codecs/decode.h"
#include "decode/bind.h"
#include "decode/limits.h"
#include "decode/tiles.h"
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

void overwrite(const Tensors& targets, const Tensors& sources) {
  for (size_t i = 0; i < targets.items.size(); ++i) {
    const Tensor& target = targets.items[i];
    WritableValues(target).write(0, count_values(target.dtype, target.shape),
                                 sources.items[i].data);
  }
}

// Tensors that overlap in some other way than as plain ties are decoded apart, written, and read
// back. That shows whether the packet gives their memory one value.
class Tangle {
 public:
  Tangle() = default;
  Tangle(const Packet& packet, std::span<const CodedTile> tiles, std::span<const Tensor> targets,
         int threads) {
    std::vector<size_t> places(targets.size());
    for (const CodedTile& coded : tiles) {
      if (coded.index != 0) continue;
      places[coded.entry] = targets_.items.size();
      targets_.items.push_back(targets[coded.entry]);
    }
    wanted_ = allocate_tensors(targets_);
    for_each_tile(packet, tiles, threads, [&](size_t i) {
      const ReadEntry& entry = packet.entries[tiles[i].entry];
      decode_into(entry.codec, tiles[i].bytes, entry.reference, tiles[i].tile,
                  writable(wanted_.items[places[tiles[i].entry]]));
    });
    before_ = copy_of(targets_);
  }

  // It may be called again.
  void write() const {
    overwrite(targets_, wanted_);
    for (size_t i = 0; i < targets_.items.size(); ++i) {
      const Tensor& wanted = wanted_.items[i];
      if (are_equal(Values(targets_.items[i]), Values(wanted),
                    count_values(wanted.dtype, wanted.shape))) {
        continue;
      }
      overwrite(targets_, before_);
      throw Error("tensor " + quote(targets_.items[i].name) +
                  " shares memory to which the packet gives two different values; tie the same "
                  "tensors on both ends, or use unpack");
    }
  }

 private:
  Tensors targets_;
  Tensors wanted_;
  Tensors before_;
};

// Each entry's tensor, or an empty one where nothing is to be written.
std::vector<Tensor> find_targets(const Packet& packet, const Base& target) {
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
    if (ties.insert(source).second && looks_constant(decode_entry(packet, i, 1)))
      target.match(tensor);
  }
  return targets;
}

enum class Way : uint8_t { kSkipped, kInPlace, kTangled };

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
      for (const size_t i : group) ways[i] = Way::kTangled;
    }
  }
  return ways;
}

}  // namespace

struct Overwrite::Plan {
  Plan(Packet& packet, const Base& target, int threads)
      : packet(packet), threads(threads), targets(find_targets(packet, target)) {
    const std::vector<Way> ways = choose_ways(packet, targets);
    all = open_tiles(packet, SparseTiles::kDense, threads);
    std::vector<CodedTile> tangled;
    for (const CodedTile& coded : all) {
      if (ways[coded.entry] == Way::kInPlace) in_place.push_back(coded);
      if (ways[coded.entry] == Way::kTangled) tangled.push_back(coded);
    }
    int64_t nbytes = 0;
    for (const Tensor& tensor : targets) nbytes += static_cast<int64_t>(tensor.nbytes());
    std::atomic<int64_t> room = (nbytes / 12) + (4 << 20);
    rehearsals.resize(in_place.size());
    for_each_tile(packet, in_place, threads, [&](size_t i) {
      rehearsals[i].run(packet.entries[in_place[i].entry], in_place[i], room);
    });
    tangle = Tangle(packet, tangled, targets, threads);
  }

  const Packet& packet;
  int threads;
  std::vector<Tensor> targets;
  std::vector<CodedTile> all;
  std::vector<CodedTile> in_place;
  std::vector<Rehearsal> rehearsals;  // one for each of those
  Tangle tangle;
};

Overwrite::Overwrite(Packet& packet, const Base& target, int threads)
    : plan_(std::make_unique<Plan>(packet, target, threads)) {}
Overwrite::~Overwrite() = default;

std::span<const CodedTile> Overwrite::tiles() const { return plan_->all; }

void Overwrite::write(Commit& commit) const {
  const Plan& plan = *plan_;
  commit.run([&] { plan.tangle.write(); });
  const int threads = threads_for(values_in(plan.in_place), plan.threads);
  commit.for_each(plan.in_place.size(), threads, [&](size_t i) {
    const CodedTile& coded = plan.in_place[i];
    plan.rehearsals[i].perform(plan.packet.entries[coded.entry], coded,
                               WritableValues(plan.targets[coded.entry]));
  });
}

Tensors apply(ByteSpan packet, const Tensors& tensors, int threads) {
  const auto target = open_base(&tensors, threads);
  Packet read = read_packet(packet, target.get());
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
  const Overwrite overwrite(read, *target, threads);
  Commit commit(working_bytes(read, overwrite.tiles()));
  overwrite.write(commit);
  return extra_state;
}

}  // namespace shoestring
