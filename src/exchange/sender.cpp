#include "shoestring/sender.h"

#include <algorithm>
#include <mutex>
#include <ranges>

#include "base/dtype.h"
#include "base/interrupt.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/turns.h"
#include "codecs/auto/auto.h"
#include "exchange/packer.h"
#include "exchange/sender_state.h"
#include "packet/bind.h"
#include "packet/tiles.h"
#include "shoestring/error.h"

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
  const auto newcomers = static_cast<size_t>(std::ranges::count(residuals, nullptr));
  check_tensor_count(state.residuals.size() + newcomers);
  return residuals;
}

// Whether an entry's change can be decoded without its base. A sum of the base and a difference
// can, to within float32's rounding, unless the sum is rounded further, raised to zero, or replaced
// verbatim.
bool speaks_for_itself(const ReadEntry& entry, std::span<const CodedTile> tiles) {
  if (!entry.reference.base.present()) return true;
  if (entry.codec == CodecId::kLossless) return entry.tiles.empty();
  return entry.codec != CodecId::kRelative && entry.codec != CodecId::kRaw &&
         size_of(entry.reference.dtype) >= 4 && !entry.nonnegative &&
         std::ranges::none_of(tiles, has_verbatim_values, &CodedTile::bytes);
}

// Moves what the packet lacks into the residuals. It goes by the packet's own bytes, so the
// residuals are true to what a receiver decodes, rounding included.
Receipt settle(SenderState& state, Packet& packet, std::span<const Draft> drafts) {
  const std::vector<CodedTile> tiles =
      open_tiles(packet, SparseTiles::kNone, state.options.threads);
  Receipt receipt;
  auto next_tile = tiles.begin();
  for (size_t i = 0; i < drafts.size(); ++i) {
    const ReadEntry& entry = packet.entries[i];
    const auto [name, is_new] = state.names.try_emplace(entry.tensor.name, state.residuals.size());
    if (is_new) state.residuals.emplace_back(entry.tensor);
    Receipt::Item& item = receipt.items.emplace_back(Receipt::Item{name->second});
    const std::span own_tiles(next_tile,
                              entry.codec == CodecId::kSparse ? 0 : drafts[i].tiling.size());
    next_tile += std::ssize(own_tiles);
    if (has_residual(entry) && !speaks_for_itself(entry, own_tiles))
      item.changes.resize(own_tiles.size());
  }
  std::vector<Residual*> owing(drafts.size());
  for (size_t i = 0; i < drafts.size(); ++i) {
    if (has_residual(packet.entries[i])) owing[i] = &state.residuals[receipt.items[i].residual];
  }
  expect_all(packet, drafts, owing);

  for_each_tile(packet, tiles, state.options.threads, [&](size_t i) {
    const CodedTile& coded = tiles[i];
    const ReadEntry& entry = packet.entries[coded.entry];
    Receipt::Item& item = receipt.items[coded.entry];
    Residual* residual = owing[coded.entry];
    if (residual == nullptr && item.changes.empty()) return;
    const DecodedTile decoded(entry.codec, coded.bytes, entry.reference, coded.tile);
    if (residual != nullptr) {
      residual->keep_shortfall(drafts[coded.entry].update.values, decoded, coded.tile);
    }
    if (!item.changes.empty()) {
      item.changes[coded.index] = record_change(entry.reference, decoded, coded.tile);
    }
  });
  return receipt;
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

  const Uninterrupted to_the_end;
  const auto residual_of = [&](const CodedTile& coded) -> Residual& {
    return state.residuals[receipt.items[coded.entry].residual];
  };
  for (const CodedTile& coded : tiles) residual_of(coded).open();
  for_each_tile(packet, tiles, state.options.threads, [&](size_t i) {
    const DType dtype = packet.entries[tiles[i].entry].reference.dtype;
    residual_of(tiles[i]).add(dtype, decode(tiles[i]), tiles[i].tile);
  });
}

}  // namespace

struct Sender::State : SenderState {
  explicit State(SenderState state) : SenderState(std::move(state)) { check_options(options); }

  Turns turns;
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
  const std::scoped_lock lock(state_->turns);
  const DefaultFloatMode mode;
  const Tensors named = checked(tensors);
  const auto opened = open_base(base, state_->options.threads);
  Packer packer(named, opened.get(), state_->options, find_residuals(*state_, named));
  const ByteSpan bytes = packer.write(extras, allocate);

  const Uninterrupted to_the_end;
  Packet packet = read_packet(bytes);
  bind_base(packet, opened.get());
  state_->receipts.push_back(settle(*state_, packet, packer.drafts()));
  state_->receipts.back().checksum = checksum_of(bytes);
  forget_old_receipts(*state_);
}

void Sender::reclaim(ByteSpan packet) {
  const std::scoped_lock lock(state_->turns);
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
  const std::scoped_lock lock(state_->turns);
  state_->options = options;
}

Bytes Sender::save() const {
  const std::scoped_lock lock(state_->turns);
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
