#include "shoestring/aggregator.h"

#include <array>
#include <cmath>
#include <mutex>

#include "base/dtype.h"
#include "base/interrupt.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/turns.h"
#include "exchange/extra_means.h"
#include "exchange/mean.h"
#include "exchange/staged_tile.h"
#include "exchange/unpack.h"
#include "packet/limits.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

struct Account {
  Tensor tensor;                   // the base's, or with no base just a name, dtype and shape
  std::unique_ptr<Mean> mean{};    // from its first sender of any weight
  std::optional<Tensor> latest{};  // extra state that has no mean, and stands in for it
};

}  // namespace

struct Aggregator::State {
  State(const Tensors* given_base, Divisor divisor, const UnpackOptions& options)
      : base(open_base(given_base, options.threads)), divisor(divisor), options(options) {
    if (!base) return;
    is_list = base->tensors().is_list;
    for (const Tensor& tensor : base->tensors().items) account_of(tensor);
  }

  Account& account_of(const Tensor& tensor) {
    const auto [name, is_new] = names.try_emplace(tensor.name, accounts.size());
    if (is_new) accounts.push_back({tensor});
    return accounts[name->second];
  }

  const std::string& name_of(const Entry& entry) const {
    return entry.slot ? (*base)[*entry.slot].name : entry.tensor.name;
  }

  // Extra state has a mean only while it is floats of one shape. Otherwise the latest counts.
  bool is_carried(const Entry& entry) const {
    if (!is_extra_state(entry.tensor.name)) return false;
    if (!is_float(value_type(entry.tensor.dtype)) || (base && !entry.slot)) return true;
    const auto found = names.find(name_of(entry));
    return found != names.end() && !have_same_layout(accounts[found->second].tensor, entry.tensor);
  }

  bool is_averaged(const ReadEntry& entry) const { return !entry.repeats && !is_carried(entry); }

  // That which the base has no name for is left out.
  std::vector<Tensor> decode_carried(const Packet& packet) const {
    std::vector<Tensor> carried;
    for (size_t i = 0; i < packet.entries.size(); ++i) {
      const ReadEntry& entry = packet.entries[i];
      if (!is_carried(entry) || (base && !names.contains(name_of(entry)))) continue;
      carried.emplace_back(decode_entry(packet, i, options.threads)).name = name_of(entry);
    }
    return carried;
  }

  // Each averaged entry's mean. New ones are all allocated before any is entered, in case memory
  // runs out.
  std::vector<Mean*> open_means(const Packet& packet) {
    std::vector<std::unique_ptr<Mean>> fresh;
    fresh.reserve(packet.entries.size());
    for (const ReadEntry& entry : packet.entries) {
      const auto found = names.find(name_of(entry));
      const bool is_open = found != names.end() && accounts[found->second].mean;
      fresh.push_back(is_open || !is_averaged(entry) ? nullptr : make_mean(entry.tensor, divisor));
    }
    std::vector<Mean*> means(fresh.size());
    for (size_t i = 0; i < fresh.size(); ++i) {
      const ReadEntry& entry = packet.entries[i];
      if (!is_averaged(entry)) continue;
      Account& account = account_of(entry.slot ? (*base)[*entry.slot] : entry.tensor);
      if (fresh[i]) account.mean = std::move(fresh[i]);
      means[i] = account.mean.get();
    }
    return means;
  }

  // Throws unless the packet belongs with the base and the packets so far.
  void admit(Packet& packet) const {
    if (packet.header.base) {
      bind_base(packet, base.get());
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

  void admit_without_base(const Packet& packet) const {
    const bool is_first = total_weight == 0;
    if (!is_first && is_list != packet.header.is_list) {
      throw Error("packets of lists and packets of named tensors cannot be averaged together");
    }
    size_t count = accounts.size();
    double nbytes = 0;
    for (const Account& account : accounts) nbytes += static_cast<double>(account.tensor.nbytes());
    for (const Entry& entry : packet.entries) {
      const Tensor& tensor = entry.tensor;
      if (const auto found = names.find(tensor.name); found != names.end()) {
        if (is_carried(entry)) {
          nbytes += static_cast<double>(tensor.nbytes());
          continue;
        }
        const Tensor& known = accounts[found->second].tensor;
        if (have_same_layout(tensor, known)) continue;
        throw Error(describe_mismatch(tensor, known, "in earlier packets"));
      }
      if (!is_first && divisor == Divisor::kAll) {
        throw Error("unknown name: tensor " + quote(tensor.name) + " is not in the first packet; " +
                    "if senders cover different tensors, give a base or the divisor \"tensor\"");
      }
      ++count;
      nbytes += static_cast<double>(tensor.nbytes());
    }
    check_tensor_count(count);
    check_decoded_size(nbytes, options.max_decoded_bytes);
    check_decoding_work(packet, options.max_decoded_bytes);
  }

  void finish_tile(const Account& account, const Tile& tile, const Tensor& out) const {
    const Values origin = account.latest ? Values(*account.latest)
                          : base         ? Values(account.tensor)
                                         : Values();
    Block scratch;
    tile.for_each_run([&](const Run& run) {
      uint8_t* place = writable(out, run.position);
      if (!account.mean || account.latest) {
        origin.copy(run.position, run.count, place);
      } else if (!account.mean->finish(run, origin.read(run.position, run.count, scratch),
                                       total_weight, place)) {
        throw NonFinite("the weighted sum of tensor " + quote(account.tensor.name) + " overflowed");
      }
    });
  }

  const std::unique_ptr<const Base> base;
  const Divisor divisor;
  const UnpackOptions options;

  bool is_list = false;  // known from the base or the first packet
  std::vector<Account> accounts;
  NameIndex names;
  double total_weight = 0;
  ExtraMeans extras;
  Stage stage;
  Turns turns;
};

Divisor parse_divisor(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"all", "tensor", "element"};
  return static_cast<Divisor>(choose("divisor", name, kNames));
}

Aggregator::Aggregator(const Tensors* base, Divisor divisor, const UnpackOptions& options)
    : state_(std::make_unique<State>(base, divisor, options)) {}
Aggregator::Aggregator(Aggregator&&) noexcept = default;
Aggregator& Aggregator::operator=(Aggregator&&) noexcept = default;
Aggregator::~Aggregator() = default;

void Aggregator::add(ByteSpan packet, double weight) {
  State& state = *state_;
  const std::scoped_lock lock(state.turns);
  const DefaultFloatMode mode;
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("a weight must be finite and not negative or NaN, but this one is " +
                describe(weight));
  }
  if (!std::isfinite(state.total_weight + weight)) throw Error("the total weight would overflow");
  Packet read = read_packet(packet);
  state.admit(read);

  std::vector<CodedTile> tiles = open_tiles(read, SparseTiles::kDense, state.options.threads);
  std::erase_if(tiles, [&](auto& coded) { return !state.is_averaged(read.entries[coded.entry]); });
  const std::vector<Tensor> carried = state.decode_carried(read);
  std::vector<StagedTile> staged(tiles.size());
  state.stage.reset(values_in(tiles));
  for_each_tile(read, tiles, state.options.threads, [&](size_t i) {
    staged[i].check(read.entries[tiles[i].entry], tiles[i], state.stage);
  });
  if (weight == 0) return;

  const Uninterrupted to_the_end;
  const std::vector<Mean*> means = state.open_means(read);
  for (size_t i = 0; i < means.size(); ++i) {
    if (means[i] != nullptr) means[i]->begin(weight, read.entries[i].nonnegative);
  }
  for (const Tensor& tensor : carried) state.account_of(tensor).latest = tensor;
  for_each_tile(read, tiles, state.options.threads, [&](size_t i) {
    staged[i].count(read.entries[tiles[i].entry], tiles[i], *means[tiles[i].entry]);
  });
  state.extras.add(read.header.extras, weight);
  if (!state.base) state.is_list = read.header.is_list;
  state.total_weight += weight;
}

Extras Aggregator::extras() const {
  const std::scoped_lock lock(state_->turns);
  return state_->extras.means();
}

Tensors Aggregator::finish() const {
  State& state = *state_;
  const std::scoped_lock lock(state.turns);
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
  for (const Account& account : state.accounts) {
    const Tensor& like = account.latest ? *account.latest : account.tensor;
    const Tiling tiling(like.dtype, like.shape);
    for (size_t i = 0; i < tiling.size(); ++i) tiles.emplace_back(means.items.size(), tiling[i]);
    values += tiling.values();
    means.items.push_back(like);
  }
  means = allocate_tensors(std::move(means));
  parallel_for(tiles.size(), threads_for(values, state.options.threads), [&](size_t i) {
    const auto& [index, tile] = tiles[i];
    state.finish_tile(state.accounts[index], tile, means.items[index]);
  });
  return means;
}

}  // namespace shoestring
