#include "shoestring/aggregator.h"

#include <array>
#include <cmath>
#include <mutex>

#include "base/commit.h"
#include "base/dtype.h"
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

constexpr const char* kIfSendersDiffer =
    "if senders cover different tensors, give a base or the divisor \"tensor\"";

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

  // If it throws, it may be called again.
  Account& account_of(const Tensor& tensor) {
    const size_t index = names.try_emplace(tensor.name, accounts.size()).first->second;
    if (index == accounts.size()) accounts.push_back({tensor});
    return accounts[index];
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

  // For each entry that is the first to be averaged under its name, a new mean.
  std::vector<std::unique_ptr<Mean>> make_means(const Packet& packet) const {
    std::vector<std::unique_ptr<Mean>> fresh;
    fresh.reserve(packet.entries.size());
    for (const ReadEntry& entry : packet.entries) {
      const auto found = names.find(name_of(entry));
      const bool is_open = found != names.end() && accounts[found->second].mean;
      fresh.push_back(is_open || !is_averaged(entry) ? nullptr : make_mean(entry.tensor, divisor));
    }
    return fresh;
  }

  // Counts tiles that have been checked. If this throws, nothing has changed.
  void count(const Packet& packet, double weight, std::span<const CodedTile> tiles,
             std::span<StagedTile> staged, std::vector<Tensor> carried) {
    std::vector<std::unique_ptr<Mean>> fresh = make_means(packet);
    std::vector<Mean*> means(fresh.size());

    constexpr uint64_t kToGrowTheTables = 1024;  // for each name
    Commit commit(working_bytes(packet, tiles) + (kToGrowTheTables * accounts.size()) +
                  (2 * extras.nbytes()));
    for (size_t i = 0; i < means.size(); ++i) {
      const ReadEntry& entry = packet.entries[i];
      if (!is_averaged(entry)) continue;
      commit.run([&] {
        Account& account = account_of(entry.slot ? (*base)[*entry.slot] : entry.tensor);
        if (fresh[i]) account.mean = std::move(fresh[i]);
        means[i] = account.mean.get();
      });
      means[i]->begin(weight, entry.nonnegative);
    }
    for (Tensor& tensor : carried)
      commit.run([&] { account_of(tensor).latest = std::move(tensor); });
    commit.for_each(tiles.size(), threads_for(values_in(tiles), options.threads), [&](size_t i) {
      staged[i].count(packet.entries[tiles[i].entry], tiles[i], *means[tiles[i].entry]);
    });
    commit.run([&] { extras.add(packet.header.extras, weight); });
    if (!base) is_list = packet.header.is_list;
    total_weight += weight;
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

  // With no base to stand in for it, a tensor that a sender leaves out would count as zeros.
  void check_nothing_is_left_out(const Packet& packet) const {
    std::vector<bool> is_sent(accounts.size());
    for (const Entry& entry : packet.entries) {
      if (const auto found = names.find(entry.tensor.name); found != names.end())
        is_sent[found->second] = true;
    }
    for (size_t i = 0; i < accounts.size(); ++i) {
      const std::string& name = accounts[i].tensor.name;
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
                    kIfSendersDiffer);
      }
      ++count;
      nbytes += static_cast<double>(tensor.nbytes());
    }
    if (divisor == Divisor::kAll) check_nothing_is_left_out(packet);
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
  Packet read = read_packet(packet, state.base.get());
  state.admit(read);
  check_finite(read.header.extras);

  std::vector<CodedTile> tiles = open_tiles(read, SparseTiles::kDense, state.options.threads);
  std::erase_if(tiles, [&](auto& coded) { return !state.is_averaged(read.entries[coded.entry]); });
  std::vector<Tensor> carried = state.decode_carried(read);
  std::vector<StagedTile> staged(tiles.size());
  state.stage.reset(values_in(tiles));
  for_each_tile(read, tiles, state.options.threads, [&](size_t i) {
    staged[i].check(read.entries[tiles[i].entry], tiles[i], state.stage);
  });
  if (weight != 0) state.count(read, weight, tiles, staged, std::move(carried));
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
