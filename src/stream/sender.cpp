#include "shoestring/sender.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "base/commit.h"
#include "base/dtype.h"
#include "base/fork_safe_mutex.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/text.h"
#include "codecs/auto/auto.h"
#include "decode/bind.h"
#include "decode/tiles.h"
#include "encode/packer.h"
#include "shoestring/error.h"
#include "stream/feedback.h"
#include "stream/feedback_check.h"
#include "stream/sender_state.h"

namespace shoestring {
namespace {

std::vector<const Residual*> find_residuals(const SenderState& state, const Tensors& tensors) {
  std::vector<const Residual*> residuals;
  for (const Tensor& tensor : tensors.items) {
    residuals.push_back(nullptr);
    const auto found = state.names.find(tensor.name);
    if (found == state.names.end() || is_extra_state(tensor.name)) continue;
    const Residual& residual = state.residuals[found->second];
    if (!have_same_layout(tensor, residual.tensor())) {
      throw Error(describe_mismatch(tensor, residual.tensor(), "in this Sender's earlier packets") +
                  "; use a new Sender");
    }
    residuals.back() = &residual;
  }
  const auto added = static_cast<size_t>(std::ranges::count(residuals, nullptr));
  check_tensor_count(state.residuals.size() + added);
  return residuals;
}

// Whether an entry's change can be decoded without its base. A sum of the base and a difference
// can, to within float32's rounding, unless the sum is rounded further, raised to zero, or replaced
// verbatim.
bool decodes_without_base(const ReadEntry& entry, std::span<const CodedTile> tiles) {
  if (!entry.reference.base.present()) return true;
  if (entry.codec == CodecId::kLossless) return entry.tiles.empty();
  return entry.codec != CodecId::kRelative && entry.codec != CodecId::kRaw &&
         size_of(entry.reference.dtype) >= 4 && !entry.nonnegative &&
         std::ranges::none_of(tiles, has_verbatim_values, &CodedTile::bytes);
}

// A packet's receipt, with room for its records.
struct BlankReceipt {
  Receipt receipt;
  std::vector<Bytes*> records;  // for each tile, its place in the receipt or nullptr
  uint64_t most_bytes = 0;      // that they take
};

BlankReceipt blank_receipt(const Packet& packet, std::span<const CodedTile> tiles) {
  BlankReceipt blank{{.items = std::vector<Receipt::Item>(packet.entries.size())}, {}};
  while (blank.records.size() < tiles.size()) {
    const std::span rest = tiles.subspan(blank.records.size());
    const size_t index = rest[0].entry;
    const std::span own(
        rest.begin(), std::ranges::find_if(rest, [&](auto& next) { return next.entry != index; }));
    const ReadEntry& entry = packet.entries[index];
    std::vector<Bytes>& changes = blank.receipt.items[index].changes;
    if (has_residual(entry) && !decodes_without_base(entry, own)) {
      changes.resize(own.size());
      blank.most_bytes +=
          values_in(own) * (1 + std::max<size_t>(size_of(entry.reference.dtype), 4));
    }
    for (size_t i = 0; i < own.size(); ++i)
      blank.records.push_back(changes.empty() ? nullptr : &changes[i]);
  }
  return blank;
}

// Keeps what the packet lacks, and its receipt. If this throws, nothing has changed.
void count_packet(SenderState& state, ByteSpan bytes, const Base* base,
                  std::span<const TensorJob> jobs) {
  Packet packet = read_packet(bytes);
  bind_base(packet, base);
  const std::vector<CodedTile> tiles =
      open_tiles(packet, SparseTiles::kNone, state.options.threads);
  auto [receipt, records, most_bytes] = blank_receipt(packet, tiles);
  receipt.checksum = checksum_of(bytes);

  const size_t known = state.residuals.size();
  std::vector<Residual> added;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Tensor& tensor = packet.entries[i].tensor;
    const auto found = state.names.find(tensor.name);
    receipt.items[i].residual = found != state.names.end() ? found->second : known + added.size();
    if (found == state.names.end()) added.emplace_back(tensor);
  }
  std::vector<Residual*> residuals;
  for (const auto& [index, changes] : std::span(receipt.items).first(jobs.size()))
    residuals.push_back(index < known ? &state.residuals[index] : &added[index - known]);
  Shortfall shortfall(packet, jobs, std::move(residuals));

  constexpr uint64_t kToGrowTheTables = 512;  // for each name
  Commit commit(working_bytes(packet, tiles) + most_bytes + (kToGrowTheTables * known));
  shortfall.keep(commit, tiles, state.options.threads, records);
  for (Residual& residual : added) {
    commit.run([&] {
      state.names.try_emplace(residual.tensor().name, state.residuals.size());
      state.residuals.push_back(std::move(residual));
    });
  }
  commit.run([&, &kept = receipt] { state.receipts.push_back(std::move(kept)); });
}

void forget_old_receipts(SenderState& state) {
  constexpr size_t kMaxReceipts = 16;
  size_t room = size_t{4} << 20;
  for (const Residual& residual : state.residuals) room += residual.bytes().size() / 8;

  size_t kept = 0;
  size_t used = 0;
  for (const Receipt& receipt : std::views::reverse(state.receipts)) {
    for (const Receipt::Item& item : receipt.items) used += cost_of(item.changes);
    if (kept == kMaxReceipts || (kept > 0 && used > room)) break;
    ++kept;
  }
  while (state.receipts.size() > kept) state.receipts.pop_front();
}

void give_back(SenderState& state, Packet& packet, const Receipt& receipt) {
  if (packet.entries.size() != receipt.items.size() || packet.header.is_in_checkpoint)
    throw_malformed("a receipt is another packet's");
  describe_entries(packet, [&](size_t i) -> const Tensor& {
    if (is_extra_state(packet.entries[i].tensor.name)) return packet.entries[i].tensor;
    return state.residuals[receipt.items[i].residual].tensor();
  });
  std::vector<CodedTile> tiles = open_tiles(packet, SparseTiles::kNone, state.options.threads);
  for (CodedTile& coded : tiles) {
    const Receipt::Item& item = receipt.items[coded.entry];
    ReadEntry& entry = packet.entries[coded.entry];
    if (item.changes.empty() || !has_residual(entry)) continue;
    entry.codec = CodecId::kLossless;
    entry.reference = {state.residuals[item.residual].real_type()};
    coded.bytes = item.changes[coded.index];
  }
  std::erase_if(tiles, [&](const CodedTile& coded) {
    const ReadEntry& entry = packet.entries[coded.entry];
    return (coded.bytes.empty() && !entry.reference.product && !entry.reference.named) ||
           !has_residual(entry);
  });

  // A loaded receipt is untrusted, so every tile is tried before any counts.
  const auto decode = [&](const CodedTile& coded) {
    const ReadEntry& entry = packet.entries[coded.entry];
    return DecodedTile(entry.codec, coded.bytes, entry.reference, coded.tile);
  };
  for_each_tile(packet, tiles, state.options.threads, [&](size_t i) { decode(tiles[i]); });

  const auto residual_of = [&](const CodedTile& coded) -> Residual& {
    return state.residuals[receipt.items[coded.entry].residual];
  };
  std::map<Residual*, Residual> copies;
  for (const CodedTile& coded : tiles) {
    Residual& residual = residual_of(coded);
    if (residual.holders() != 1 && !copies.contains(&residual))
      copies.emplace(&residual, residual.copy());
  }

  Commit commit(working_bytes(packet, tiles));
  for (const auto& [residual, copy] : copies) residual->share(copy);
  commit.for_each(tiles.size(), threads_for(values_in(tiles), state.options.threads),
                  [&](size_t i) {
                    const DType dtype = packet.entries[tiles[i].entry].reference.dtype;
                    residual_of(tiles[i]).add(dtype, decode(tiles[i]), tiles[i].tile);
                  });
}

}  // namespace

struct Sender::State : SenderState {
  explicit State(SenderState state) : SenderState(std::move(state)) { check_options(options); }

  FeedbackCheck check;
  ForkSafeMutex mutex;
};

Sender::Sender(const PackOptions& options)
    : state_(std::make_unique<State>(SenderState{options})) {}
Sender::Sender(Sender&&) noexcept = default;
Sender& Sender::operator=(Sender&&) noexcept = default;
Sender::~Sender() = default;

Bytes Sender::pack(const Tensors& tensors, const Tensors* base, const Extras& extras) {
  Bytes packet;
  pack_into(resizing(packet), tensors, base, extras);
  return packet;
}

void Sender::pack_into(const PacketAllocator& allocate, const Tensors& tensors, const Tensors* base,
                       const Extras& extras) {
  const std::scoped_lock lock(state_->mutex);
  const DefaultFloatMode mode;
  const Tensors named = checked(tensors);
  const auto opened = open_base(base, state_->options.threads);
  check_keys(state_->options.policy, [&] {
    std::vector<Tensor> known = nameable(named, opened.get());
    for (const Residual& residual : state_->residuals) known.push_back(residual.tensor());
    return known;
  });
  Packer packer(named, opened.get(), state_->options, find_residuals(*state_, named));
  FeedbackCheck check = state_->check.after(packer.jobs(), Feedback::kOn);
  count_packet(*state_, packer.write(extras, allocate), opened.get(), packer.jobs());
  state_->check = std::move(check);
  forget_old_receipts(*state_);
}

void Sender::reclaim(ByteSpan packet) {
  const std::scoped_lock lock(state_->mutex);
  Packet read = read_packet(packet);
  auto& receipts = state_->receipts;
  const auto found = std::ranges::find(receipts.rbegin(), receipts.rend(), checksum_of(packet),
                                       &Receipt::checksum);
  if (found == receipts.rend()) {
    throw Error(
        "this packet cannot be reclaimed: it is not one of this Sender's latest, or it has been "
        "reclaimed already");
  }
  give_back(*state_, read, *found);
  receipts.erase(std::next(found).base());
}

void Sender::set_options(const PackOptions& options) {
  check_options(options);
  const std::scoped_lock lock(state_->mutex);
  state_->options = options;
}

Bytes Sender::save() const {
  const std::scoped_lock lock(state_->mutex);
  return save_state(*state_);
}

Sender Sender::load(ByteSpan saved, int threads) {
  SenderState state = load_state(saved);
  state.options.threads = threads;
  Sender sender;
  sender.state_ = std::make_unique<State>(std::move(state));
  return sender;
}

}  // namespace shoestring
