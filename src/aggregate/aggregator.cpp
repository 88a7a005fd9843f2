#include "shoestring/aggregator.h"

#include <array>
#include <cmath>
#include <mutex>

#include "aggregate/add_tile.h"
#include "aggregate/extra_means.h"
#include "aggregate/mean.h"
#include "base/commit.h"
#include "base/dtype.h"
#include "base/fork_safe_mutex.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/text.h"
#include "decode/limits.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr const char* kIfSendersDiffer =
    "if senders cover different tensors, give a base or the divisor \"tensor\"";

struct TensorTotal {
  Tensor tensor;                   // the base's, or with no base just a name, dtype and shape
  std::unique_ptr<Mean> mean{};    // from its first sender of any weight
  std::optional<Tensor> latest{};  // extra state that has no mean, and stands in for it
};

}  // namespace

struct Aggregator::State {
  State(const BaseRef& given_base, Divisor divisor, const UnpackOptions& options)
      : base(open_base(given_base, options.threads)), divisor(divisor), options(options) {
    if (!base) return;
    is_list = base->tensors().is_list;
    for (const Tensor& tensor : base->tensors().items) total_of(tensor);
  }

  // If it throws, it may be called again.
  TensorTotal& total_of(const Tensor& tensor) {
    const size_t index = names.try_emplace(tensor.name, totals.size()).first->second;
    if (index == totals.size()) totals.push_back({tensor});
    return totals[index];
  }

  const std::string& name_of(const Entry& entry) const {
    return entry.slot ? (*base)[*entry.slot].name : entry.tensor.name;
  }

  // Extra state has a mean only while it is floats of one shape. Otherwise the latest counts.
  bool has_no_mean(const Entry& entry) const {
    if (!is_extra_state(entry.tensor.name)) return false;
    if (!is_float(value_type(entry.tensor.dtype)) || (base && !entry.slot)) return true;
    const auto found = names.find(name_of(entry));
    return found != names.end() && !have_same_layout(totals[found->second].tensor, entry.tensor);
  }

  bool is_averaged(const ReadEntry& entry) const { return !entry.repeats && !has_no_mean(entry); }

  // That which the base has no name for is left out.
  std::vector<Tensor> decode_unaveraged(const Decoder& decoder) const {
    const Packet& packet = decoder.packet();
    std::vector<Tensor> unaveraged;
    for (size_t i = 0; i < packet.entries.size(); ++i) {
      const ReadEntry& entry = packet.entries[i];
      if (!has_no_mean(entry) || (base && !names.contains(name_of(entry)))) continue;
      unaveraged.emplace_back(decoder.decode_entry(i)).name = name_of(entry);
    }
    return unaveraged;
  }

  // For each entry that is the first to be averaged under its name, a new mean.
  std::vector<std::unique_ptr<Mean>> make_means(const Packet& packet) const {
    std::vector<std::unique_ptr<Mean>> fresh;
    fresh.reserve(packet.entries.size());
    for (const ReadEntry& entry : packet.entries) {
      const auto found = names.find(name_of(entry));
      const bool is_open = found != names.end() && totals[found->second].mean;
      fresh.push_back(is_open || !is_averaged(entry) ? nullptr : make_mean(entry.tensor, divisor));
    }
    return fresh;
  }

  // Counts tiles that have been checked. If this throws, nothing has changed.
  void count(const Decoder& decoder, double weight, std::span<const CodedTile> tiles,
             std::span<const KeptChanges> kept, std::vector<Tensor> unaveraged) {
    const Packet& packet = decoder.packet();
    std::vector<std::unique_ptr<Mean>> fresh = make_means(packet);
    std::vector<Mean*> means(fresh.size());
    std::vector<size_t> pieces_added(tiles.size());

    constexpr uint64_t kToGrowTheTables = 1024;  // for each name
    Commit commit(decoder.working_bytes(tiles) + (kToGrowTheTables * totals.size()) +
                  (2 * extras.nbytes()));
    for (size_t i = 0; i < means.size(); ++i) {
      const ReadEntry& entry = packet.entries[i];
      if (!is_averaged(entry)) continue;
      commit.run([&] {
        TensorTotal& total = total_of(entry.slot ? (*base)[*entry.slot] : entry.tensor);
        if (fresh[i]) total.mean = std::move(fresh[i]);
        means[i] = total.mean.get();
      });
      means[i]->begin(weight, entry.nonnegative);
    }
    for (Tensor& tensor : unaveraged)
      commit.run([&] { total_of(tensor).latest = std::move(tensor); });
    commit.for_each(tiles.size(), threads_for(values_in(tiles), options.threads), [&](size_t i) {
      add_tile(tiles[i], kept[i], *means[tiles[i].entry], pieces_added[i]);
    });
    commit.run([&] { extras.add(packet.header.extras, weight); });
    if (!base) is_list = packet.header.is_list;
    total_weight += weight;
  }

  // Throws unless the packet belongs with the base and the packets so far.
  void admit(const Packet& packet) const {
    if (packet.header.base) {
      for (size_t i = 0; i < packet.entries.size(); ++i) {
        const Entry& entry = packet.entries[i];
        check_repeat(packet, i);
        if (!entry.whole_shape && (entry.slot || is_extra_state(entry.tensor.name))) continue;
        throw WrongBase(
            "tensor " + quote(entry.tensor.name) +
            " was packed with no twin of its shape in the base, and so cannot be averaged");
      }
      check_limits(packet, SparseTiles::kDense, options.max_decoded_bytes);
    } else if (base) {
      base->check_form(packet.header.is_list);
      for (const Entry& entry : packet.entries) base->match(entry.tensor);
      throw WrongBase("the packet was packed without a base, but this Aggregator has one");
    } else {
      admit_without_base(packet);
    }
  }

  // With no base to stand in for it, a tensor that a sender leaves out would count as zeros.
  void check_nothing_is_left_out(const Packet& packet) const {
    std::vector<bool> is_sent(totals.size());
    for (const Entry& entry : packet.entries) {
      if (const auto found = names.find(entry.tensor.name); found != names.end())
        is_sent[found->second] = true;
    }
    for (size_t i = 0; i < totals.size(); ++i) {
      const std::string& name = totals[i].tensor.name;
      if (is_sent[i] || is_extra_state(name)) continue;
      throw Error("tensor " + quote(name) + " is in the first packet but not in this one; " +
                  kIfSendersDiffer);
    }
  }

  void admit_without_base(const Packet& packet) const {
    const bool is_first = total_weight == 0;
    if (!is_first && is_list != packet.header.is_list) {
      throw Error("packets of lists and packets of named tensors cannot be averaged together");
    }
    size_t count = totals.size();
    double nbytes = 0;
    for (const TensorTotal& total : totals) nbytes += static_cast<double>(total.tensor.nbytes());
    for (const Entry& entry : packet.entries) {
      const Tensor& tensor = entry.tensor;
      if (const auto found = names.find(tensor.name); found != names.end()) {
        if (has_no_mean(entry)) {
          nbytes += static_cast<double>(tensor.nbytes());
          continue;
        }
        const Tensor& known = totals[found->second].tensor;
        if (have_same_layout(tensor, known)) continue;
        throw Error(describe_mismatch(tensor, known, "in earlier packets"));
      }
      if (!is_first && divisor == Divisor::kAll) {
        throw Error("unknown name: tensor " + quote(tensor.name) + " is not in the first packet; " +
                    kIfSendersDiffer);
      }
      ++count;
      nbytes += static_cast<double>(tensor.nbytes());
    }
    if (divisor == Divisor::kAll) check_nothing_is_left_out(packet);
    check_tensor_count(count);
    check_decoded_size(nbytes, options.max_decoded_bytes);
    check_decoding_work(packet.entries, options.max_decoded_bytes);
  }

  void finish_tile(const TensorTotal& total, const Tile& tile, const Tensor& out) const {
    const Values origin = total.latest ? Values(*total.latest)
                          : base       ? Values(total.tensor)
                                       : Values();
    Block scratch;
    tile.for_each_run([&](const Run& run) {
      uint8_t* place = writable(out, run.position);
      if (!total.mean || total.latest) {
        origin.copy(run.position, run.count, place);
      } else if (!total.mean->finish(run, origin.read(run.position, run.count, scratch),
                                     total_weight, place)) {
        throw NonFinite("the weighted sum of tensor " + quote(total.tensor.name) + " overflowed");
      }
    });
  }

  const std::shared_ptr<const IndexedBase> base;
  const Divisor divisor;
  const UnpackOptions options;

  bool is_list = false;  // known from the base or the first packet
  std::vector<TensorTotal> totals;
  NameIndex names;
  double total_weight = 0;
  ExtraMeans extras;
  ChangeArena arena;
  ForkSafeMutex mutex;
};

Divisor parse_divisor(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"all", "tensor", "element"};
  return static_cast<Divisor>(choose("divisor", name, kNames));
}

Aggregator::Aggregator(const BaseRef& base, Divisor divisor, const UnpackOptions& options)
    : state_(std::make_unique<State>(base, divisor, options)) {}
Aggregator::Aggregator(Aggregator&&) noexcept = default;
Aggregator& Aggregator::operator=(Aggregator&&) noexcept = default;
Aggregator::~Aggregator() = default;

void Aggregator::add(ByteSpan packet, double weight) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const DefaultFloatMode mode;
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("a weight must be finite and not negative or NaN, but this one is " +
                describe(weight));
  }
  if (!std::isfinite(state.total_weight + weight)) throw Error("the total weight would overflow");
  const Decoder decoder(packet, {state.base.get(), state.options.threads});
  state.admit(decoder.packet());
  check_finite(decoder.header().extras);

  std::vector<CodedTile> tiles = decoder.open_tiles(SparseTiles::kDense);
  std::erase_if(tiles, [&](const CodedTile& coded) {
    return !state.is_averaged(decoder.entries()[coded.entry]);
  });
  std::vector<Tensor> unaveraged = state.decode_unaveraged(decoder);
  state.arena.reset(values_in(tiles));  // a byte for each
  const auto kept = check_tiles(decoder, tiles, Use::kAddDifferences, state.arena);
  if (weight != 0) state.count(decoder, weight, tiles, kept, std::move(unaveraged));
}

Extras Aggregator::extras() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->extras.means();
}

Tensors Aggregator::finish() const {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const DefaultFloatMode mode;
  if (state.total_weight == 0) {
    throw Error("the total weight is zero: a mean needs a packet with a weight above 0");
  }
  if (state.base && state.base->has_changed(state.options.threads)) {
    throw WrongBase(
        "the base has changed since this Aggregator was made; give it a copy of a model that goes "
        "on training");
  }

  Tensors means{.is_list = state.is_list};
  std::vector<std::pair<size_t, Tile>> tiles;
  uint64_t values = 0;
  for (const TensorTotal& total : state.totals) {
    const Tensor& like = total.latest ? *total.latest : total.tensor;
    const Tiling tiling(like.dtype, like.shape);
    for (size_t i = 0; i < tiling.size(); ++i) tiles.emplace_back(means.items.size(), tiling[i]);
    values += tiling.values();
    means.items.push_back(like);
  }
  means = allocate_tensors(std::move(means));
  parallel_for(tiles.size(), threads_for(values, state.options.threads), [&](size_t i) {
    const auto& [index, tile] = tiles[i];
    state.finish_tile(state.totals[index], tile, means.items[index]);
  });
  return means;
}

}  // namespace shoestring
