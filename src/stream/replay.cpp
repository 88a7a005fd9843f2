#include "stream/replay.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/dtype.h"
#include "base/parallel.h"
#include "base/text.h"
#include "decode/limits.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// A codec may look at a base after it has delivered the values there. So runs wait until the whole
// tile is decoded. Each scattered change has a place of its own, and need not.
class InPlaceSink final : public Sink {
 public:
  InPlaceSink(const Reference& reference, const Tile& tile, const WritableValues& target,
              Marks& marks)
      : size_(size_of(reference.dtype)),
        has_base_(reference.base.present()),
        tile_(tile),
        target_(target),
        marks_(marks) {}

  void* room_for(const Run& run, Block& /*scratch*/) override {
    if (!waiting_) waiting_ = allocate<uint8_t>(tile_.count * size_);
    return &waiting_[run.offset * size_];
  }

  void put(const Run& run, const void* values) override {
    Block unused;
    if (void* room = room_for(run, unused); room != values)
      std::memcpy(room, values, run.count * size_);
  }

  void keep_base() override {
    if (!has_base_) waiting_ = allocate_zeros<uint8_t>(tile_.count * size_);
  }

  void change(const Changes& changes) override {
    if (!has_base_) {
      WritableValues(waiting_.get(), size_, tile_.first, tile_.stride, tile_.width)
          .scatter(changes.positions, changes.count, changes.values);
      return;
    }
    marks_.mark({changes.positions, changes.count});
    target_.scatter(changes.positions, changes.count, changes.values);
  }

  void finish() {
    if (!waiting_) return;
    Block scratch;
    tile_.for_each_run([&](const Run& run) {
      const void* values = &waiting_[run.offset * size_];
      marks_.mark_changed(run, values, target_.read(run.position, run.count, scratch), size_);
      target_.write(run.position, run.count, values);
    });
  }

 private:
  size_t size_;
  bool has_base_;
  Tile tile_;
  const WritableValues& target_;
  Marks& marks_;
  Buffer<uint8_t> waiting_;
};

// Each slot's place in the layout.
std::vector<size_t> order_by_slot(const Tensors& layout) {
  std::vector<size_t> places(layout.items.size());
  std::iota(places.begin(), places.end(), 0);
  if (!layout.is_list)
    std::ranges::sort(places, {}, [&](size_t i) -> auto& { return layout.items[i].name; });
  return places;
}

// The end of a run of tensors that is worth starting threads for.
size_t end_of_batch(const Tensors& layout, std::span<const size_t> tensors, size_t first,
                    int threads) {
  constexpr uint64_t kValuesForAThread = 1 << 24;
  const uint64_t enough = kValuesForAThread * static_cast<uint64_t>(threads);
  for (uint64_t values = 0; first < tensors.size() && values < enough; ++first)
    values += layout.items[tensors[first]].size();
  return first;
}

}  // namespace

Tensors layout_of(const Tensors& tensors) {
  Tensors layout{.is_list = tensors.is_list};
  for (const Tensor& tensor : tensors.items) {
    if (!is_extra_state(tensor.name))
      layout.items.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  return layout;
}

TileCopy::TileCopy(DType dtype, const Tile& tile, const Values& source)
    : nbytes_(tile.count * size_of(value_type(dtype))),
      memory_(source.present() ? allocate<uint8_t>(nbytes_) : allocate_zeros<uint8_t>(nbytes_)),
      values_(memory_.get(), nbytes_ / tile.count, tile.first, tile.stride, tile.width) {
  if (!source.present()) return;
  const size_t size = nbytes_ / tile.count;
  tile.for_each_run(
      [&](const Run& run) { source.copy(run.position, run.count, &memory_[run.offset * size]); });
}

void TileSteps::advance(const WritableValues& values, Marks& marks) const {
  for (const auto& [coded, has_base] : steps) {
    Reference reference = *coded.reference;
    if (has_base) reference.base = values;
    InPlaceSink sink(reference, tile, values, marks);
    decode_tile(*coded.decoder, coded.bytes, reference, tile, sink);
    sink.finish();
  }
}

void TileSteps::advance(const WritableValues& values) const {
  Marks costless(tile);
  costless.mark_all();
  advance(values, costless);
}

Replay::Replay(Packets route, const Version& held, const UnpackOptions& options)
    : threads_(options.threads), result_(held) {
  check_threads(threads_);
  keep_working_space();
  for (const ByteSpan bytes : route) {
    Packet packet = read_packet(bytes);
    const std::optional<uint64_t> result = packet.header.result;
    const auto is_plain = [](const ReadEntry& entry) {
      return !entry.whole_shape && !entry.has_own_name && !entry.codec_row().is_sparse;
    };
    if (!result || !std::ranges::all_of(packet.entries, is_plain))
      throw Unsupported("the packet is not a Publisher's, and so can be no part of a route");
    if (!packet.header.base && decoders_.empty()) {
      add_full_copy(std::move(packet), options.max_decoded_bytes);
    } else {
      add_patch(std::move(packet));
    }
    result_.fingerprint = result;
  }
  if (!result_.fingerprint) throw WrongBase("with no replica yet, a route needs a full copy");
}

void Replay::add_full_copy(Packet packet, uint64_t max_decoded_bytes) {
  check_limits(packet, SparseTiles::kDense, max_decoded_bytes);
  has_full_copy_ = true;
  result_.layout = {.is_list = packet.header.is_list};
  auto& entries = entries_.emplace_back();
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    const Tensor& tensor = packet.entries[i].tensor;
    if (is_extra_state(tensor.name)) continue;
    result_.layout.items.push_back(tensor);
    entries.emplace_back(i);
  }
  decoders_.emplace_back(std::move(packet), DecodeContext{.threads = threads_});
}

void Replay::add_patch(Packet packet) {
  if (!packet.header.base) throw WrongBase("only the first packet of a route may be a full copy");
  if (packet.header.base->fingerprint != result_.fingerprint) {
    throw WrongBase("a patch of the route needs another base, whose fingerprint is " +
                    describe_fingerprint(packet.header.base->fingerprint));
  }
  const std::vector<size_t> places = order_by_slot(result_.layout);
  auto& entries = entries_.emplace_back(places.size());
  const LayoutsOnly layouts = [&](const Packet& own, size_t i) -> const Tensor& {
    const ReadEntry& entry = own.entries[i];
    if (!entry.slot && is_extra_state(entry.tensor.name)) return entry.tensor;
    if (!entry.slot || *entry.slot >= places.size())
      throw_malformed("an entry refers to no tensor of the base");
    if (!is_unchanged(entry)) entries[places[*entry.slot]] = i;
    return result_.layout.items[places[*entry.slot]];
  };
  decoders_.emplace_back(std::move(packet), DecodeContext{layouts, threads_});
}

std::vector<size_t> Replay::find(const Followed& followed) const {
  std::vector<size_t> places(followed ? 0 : result_.layout.items.size());
  std::iota(places.begin(), places.end(), 0);
  if (!followed) return places;
  const NameIndex index = index_names(result_.layout);
  for (const std::string& name : *followed) {
    const auto found = index.find(name);
    if (found == index.end()) throw WrongBase("the full copy has no tensor " + quote(name));
    places.push_back(found->second);
  }
  std::ranges::sort(places);
  places.erase(std::ranges::unique(places).begin(), places.end());
  return places;
}

Replay::Key Replay::key_of(size_t tensor) const {
  Key key;
  for (size_t packet = 0; packet < entries_.size(); ++packet) {
    const std::optional<size_t> index = entries_[packet][tensor];
    const ReadEntry* entry = index ? &decoders_[packet].entries()[*index] : nullptr;
    key.push_back(entry ? (2 * entry->source) + (entry->nonnegative ? 1 : 0) : SIZE_MAX);
  }
  return key;
}

void Replay::for_each_tile(std::span<const size_t> tensors,
                           const std::function<void(size_t, const TileSteps&)>& visit) const {
  // Only a batch's entries are open at a time, since their factors may be large.
  for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
    end = end_of_batch(result_.layout, tensors, first, threads_);
    std::vector<std::pair<size_t, TileSteps>> tiles;
    uint64_t values = 0;
    for (size_t i = first; i < end; ++i) {
      const Tensor& tensor = result_.layout.items[tensors[i]];
      const Tiling tiling(tensor.dtype, tensor.shape);
      const size_t start = tiles.size();
      for (size_t index = 0; index < tiling.size(); ++index)
        tiles.emplace_back(i, TileSteps{index, tiling[index]});
      for (size_t packet = 0; packet < entries_.size(); ++packet) {
        const std::optional<size_t>& entry = entries_[packet][tensors[i]];
        if (!entry) continue;
        for (CodedTile& coded : decoders_[packet].open_tiles({&*entry, 1})) {
          const bool has_base = decoders_[packet].header().base.has_value();
          tiles[start + coded.index].second.steps.push_back({std::move(coded), has_base});
        }
      }
      values += tiling.values();
    }
    parallel_for(tiles.size(), threads_for(values, threads_), [&](size_t index) {
      const size_t i = tiles[index].first;
      naming({result_.layout.items[tensors[i]]}, [&] { visit(i, tiles[index].second); });
    });
  }
}

}  // namespace shoestring
