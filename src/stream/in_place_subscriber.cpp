#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <numeric>

#include "base/commit.h"
#include "base/dtype.h"
#include "base/hash.h"
#include "base/overlap.h"
#include "base/text.h"
#include "decode/overwrite.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"
#include "shoestring/subscriber.h"
#include "stream/replay.h"

namespace shoestring {
namespace {

// A tile with a larger share of changes is decoded again when it is written.
constexpr size_t kMostKeptShare = 12;

// For each tensor, a hash of each of its tiles.
using Hashes = std::vector<std::vector<uint64_t>>;

std::vector<uint64_t> hash_tiles(const Tensor& tensor, int threads) {
  const Tiling tiling(tensor.dtype, tensor.shape);
  const Values values(tensor);
  const size_t size = size_of(value_type(tensor.dtype));
  std::vector<uint64_t> hashes(tiling.size());
  parallel_for(hashes.size(), threads_for(tiling.values(), threads), [&](size_t i) {
    Hasher hasher;
    Block scratch;
    tiling[i].for_each_run([&](const Run& run) {
      hasher.add(values.read(run.position, run.count, scratch), run.count * size);
    });
    hashes[i] = hasher.digest();
  });
  return hashes;
}

// The model's tensors for these places in the layout.
std::vector<Tensor> find_targets(const Tensors& model, const Tensors& layout,
                                 std::span<const size_t> places) {
  const Tensors named = checked(model);
  const NameIndex index = index_names(named);
  std::vector<Tensor> targets;
  WriteProbe probe;
  for (const size_t place : places) {
    const Tensor& wanted = layout.items[place];
    const auto found = index.find(wanted.name);
    if (found == index.end()) throw WrongBase("the model has no tensor " + quote(wanted.name));
    const Tensor& target = targets.emplace_back(named.items[found->second]);
    check_dense(target);
    if (!have_same_layout(target, wanted))
      throw WrongBase(describe_mismatch(target, wanted, "as it is published"));
    if (target.size() != 0) check_writable(probe, target);
  }
  return targets;
}

// Which tensors share memory.
struct Sharing {
  explicit Sharing(std::span<const Tensor> targets)
      : firsts(find_first_views(targets)), overlaps(targets.size()) {
    for (const std::vector<size_t>& group : group_by_memory(targets)) {
      const bool is_plain =
          !may_overlap_itself(targets[group[0]]) &&
          std::ranges::all_of(group, [&](size_t i) { return firsts[i] == group[0]; });
      for (const size_t i : group) overlaps[i] = !is_plain;
    }
  }

  bool operator==(const Sharing&) const = default;

  std::vector<size_t> firsts;  // that is the same view
  std::vector<bool> overlaps;  // another in any other way, or itself
};

// What is to be written to one tile.
struct StagedTile {
  void keep(const Marks& marks, const Values& result, size_t size) {
    offsets = marks.offsets();
    values = allocate<uint8_t>(offsets.size() * size);
    Block scratch;
    for_each_batch([&](size_t first, std::span<const size_t> positions) {
      std::memcpy(&values[first * size], result.gather(positions.data(), positions.size(), scratch),
                  positions.size() * size);
    });
  }

  void write(const Tensor& target) const {
    const WritableValues memory(target);
    const size_t size = size_of(value_type(target.dtype));
    for_each_batch([&](size_t first, std::span<const size_t> positions) {
      memory.scatter(positions.data(), positions.size(), &values[first * size]);
    });
  }

  template <class Visit>
  void for_each_batch(const Visit& visit) const {
    const Cells cells(tile);
    std::array<size_t, kBlock> positions;
    for (size_t first = 0; first < offsets.size(); first += kBlock) {
      const size_t count = std::min(kBlock, offsets.size() - first);
      for (size_t i = 0; i < count; ++i) positions[i] = cells.position(offsets[first + i]);
      visit(first, {positions.data(), count});
    }
  }

  bool changes() const { return is_decoded_again || !offsets.empty(); }

  Tile tile;
  uint64_t seen = 0;  // the hash of the values that it was decoded against
  std::vector<uint32_t> offsets{};
  Buffer<uint8_t> values{};
  bool is_decoded_again = false;  // It has too many changes to keep.
};

struct Drift : WrongBase {
  explicit Drift(const Tensor& tensor)
      : WrongBase("tensor " + quote(tensor.name) + " has been changed by someone else") {}
};

// A route that has been decoded against the model. Members by tensor go by the order of `places`.
class Prepared {
 public:
  Prepared(Replay route, std::vector<size_t> followed, std::span<const Tensor> targets)
      : replay(std::move(route)), places(std::move(followed)), sharing(targets) {}

  // `before` is nullptr if the route starts with a full copy.
  void decode(std::span<const Tensor> targets, const Hashes* before) {
    tiles_.resize(places.size());
    hashes.resize(places.size());
    std::vector<size_t> decoded;
    for (size_t i = 0; i < places.size(); ++i) {
      const size_t first = sharing.firsts[i];
      const bool follows = first != i && replay.key_of(places[first]) == replay.key_of(places[i]);
      if (follows && (before == nullptr || (*before)[first] == (*before)[i])) continue;
      decoded.push_back(i);
      const Tiling tiling(targets[i].dtype, targets[i].shape);
      hashes[i].resize(tiling.size());
      for (size_t tile = 0; tile < tiling.size(); ++tile) tiles_[i].push_back({tiling[tile]});
    }
    for_each_tile(decoded, [&](size_t i, const TileSteps& steps) {
      const TileCopy copy(targets[i].dtype, steps.tile, Values(targets[i]));
      StagedTile& staged = tiles_[i][steps.index];
      staged.seen = hash(copy.bytes());
      if (before != nullptr && staged.seen != (*before)[i][steps.index]) throw Drift(targets[i]);
      Marks marks(steps.tile);
      steps.advance(copy.values(), marks);
      hashes[i][steps.index] = marks.any() ? hash(copy.bytes()) : staged.seen;
      staged.is_decoded_again =
          marks.count() > steps.tile.count / kMostKeptShare && !sharing.overlaps[i];
      if (!staged.is_decoded_again)
        staged.keep(marks, copy.values(), copy.bytes().size() / steps.tile.count);
    });
    join_ties(targets);
  }

  bool changes(size_t i) const {
    return std::ranges::any_of(tiles_[sharing.firsts[i]], &StagedTile::changes);
  }

  // Throws unless the model is still as `decode` saw it.
  void check(std::span<const Tensor> targets, int threads) const {
    if (Sharing(targets) != sharing)
      throw WrongBase("the model's tensors have been tied or untied since the update was fetched");
    for (size_t i = 0; i < targets.size(); ++i) {
      if (tiles_[i].empty()) continue;
      if (!std::ranges::equal(hash_tiles(targets[i], threads), tiles_[i], {}, {},
                              &StagedTile::seen))
        throw Drift(targets[i]);
    }
  }

  // It may be called again.
  void write(std::span<const Tensor> targets, int threads) {
    std::vector<std::pair<size_t, const StagedTile*>> kept;
    std::vector<size_t> again;
    uint64_t values = 0;
    for (size_t i = 0; i < places.size(); ++i) {
      for (const StagedTile& staged : tiles_[i]) {
        if (!staged.offsets.empty()) kept.emplace_back(i, &staged);
      }
      if (std::ranges::any_of(tiles_[i], &StagedTile::is_decoded_again)) again.push_back(i);
      values += targets[i].size();
    }
    parallel_for(kept.size(), threads_for(values / kMostKeptShare, threads),
                 [&](size_t i) { kept[i].second->write(targets[kept[i].first]); });
    for_each_tile(again, [&](size_t i, const TileSteps& steps) {
      StagedTile& staged = tiles_[i][steps.index];
      if (!staged.is_decoded_again) return;
      const WritableValues target(targets[i]);
      const TileCopy copy(targets[i].dtype, steps.tile,
                          replay.has_full_copy() ? Values() : Values(targets[i]));
      steps.advance(copy.values());
      Block scratch;
      steps.tile.for_each_run([&](const Run& run) {
        target.write(run.position, run.count, copy.values().read(run.position, run.count, scratch));
      });
      staged.is_decoded_again = false;
    });
  }

  Replay replay;
  std::vector<size_t> places;
  Sharing sharing;
  Hashes hashes;  // of the result

 private:
  void for_each_tile(std::span<const size_t> chosen,
                     const std::function<void(size_t, const TileSteps&)>& visit) const {
    std::vector<size_t> tensors;
    for (const size_t i : chosen) tensors.push_back(places[i]);
    replay.for_each_tile(tensors,
                         [&](size_t i, const TileSteps& steps) { visit(chosen[i], steps); });
  }

  void join_ties(std::span<const Tensor> targets) {
    for (size_t i = 0; i < places.size(); ++i) {
      const size_t first = sharing.firsts[i];
      if (first == i) continue;
      if (!hashes[i].empty() && hashes[i] != hashes[first]) {
        throw Error("tensors " + quote(targets[first].name) + " and " + quote(targets[i].name) +
                    " are one tensor in the model, but are published with different values");
      }
      hashes[i] = hashes[first];
      tiles_[i].clear();
    }
  }

  std::vector<std::vector<StagedTile>> tiles_;
};

}  // namespace

struct InPlaceSubscriber::State {
  UnpackOptions options;
  Version version{};
  std::vector<size_t> places{};  // in the layout, of the tensors that it follows
  Hashes hashes{};               // for each of those
  std::unique_ptr<Prepared> prepared{};
};

InPlaceSubscriber::InPlaceSubscriber(const UnpackOptions& options) : state_(new State{options}) {
  check_threads(options.threads);
}
InPlaceSubscriber::InPlaceSubscriber(InPlaceSubscriber&&) noexcept = default;
InPlaceSubscriber& InPlaceSubscriber::operator=(InPlaceSubscriber&&) noexcept = default;
InPlaceSubscriber::~InPlaceSubscriber() = default;

std::optional<uint64_t> InPlaceSubscriber::fingerprint() const {
  return state_->version.fingerprint;
}

void InPlaceSubscriber::adopt(const Tensors& model) {
  const int threads = state_->options.threads;
  State next{state_->options, {layout_of(checked(model)), shoestring::fingerprint(model, threads)}};
  next.places.resize(next.version.layout.items.size());
  std::iota(next.places.begin(), next.places.end(), 0);
  for (const Tensor& target : find_targets(model, next.version.layout, next.places))
    next.hashes.push_back(hash_tiles(target, threads));
  *state_ = std::move(next);
}

void InPlaceSubscriber::prepare(const Tensors& model, Packets route, const Followed& followed) {
  State& state = *state_;
  Replay replay(route, state.version, state.options);
  const bool is_afresh = replay.has_full_copy();
  std::vector<size_t> places = is_afresh ? replay.find(followed) : state.places;
  const std::vector<Tensor> targets = find_targets(model, replay.result().layout, places);
  state.prepared.reset();
  auto prepared = std::make_unique<Prepared>(std::move(replay), std::move(places), targets);
  try {
    prepared->decode(targets, is_afresh ? nullptr : &state.hashes);
  } catch (const Drift&) {
    state.version.fingerprint.reset();
    throw;
  }
  state.prepared = std::move(prepared);
}

std::vector<std::string> InPlaceSubscriber::changed() const {
  std::vector<std::string> names;
  const Prepared* prepared = state_->prepared.get();
  for (size_t i = 0; prepared != nullptr && i < prepared->places.size(); ++i) {
    if (prepared->changes(i))
      names.push_back(prepared->replay.result().layout.items[prepared->places[i]].name);
  }
  return names;
}

void InPlaceSubscriber::apply(const Tensors& model) {
  constexpr uint64_t kWorkingBytes = 64 << 20;
  State& state = *state_;
  if (!state.prepared) return;
  const int threads = state.options.threads;
  Version result = state.prepared->replay.result();
  const std::vector<Tensor> targets = find_targets(model, result.layout, state.prepared->places);
  state.prepared->check(targets, threads);

  Commit commit(kWorkingBytes);
  const std::unique_ptr<Prepared> prepared = std::move(state.prepared);
  state.version.fingerprint.reset();
  commit.run([&] { prepared->write(targets, commit.threads(threads)); });
  for (size_t i = 0; i < targets.size(); ++i) {
    if (prepared->sharing.overlaps[i] && hash_tiles(targets[i], threads) != prepared->hashes[i]) {
      throw Error("tensor " + quote(targets[i].name) +
                  " shares memory, but is published with other values than that can hold");
    }
  }
  state = {state.options, std::move(result), std::move(prepared->places),
           std::move(prepared->hashes)};
}

}  // namespace shoestring
