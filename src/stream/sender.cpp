#include "shoestring/sender.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <ranges>

#include "base/dtype.h"
#include "base/fork_safe_mutex.h"
#include "base/overlap.h"
#include "base/text.h"
#include "policy/rule.h"
#include "shoestring/error.h"
#include "stream/error_meter.h"
#include "stream/feedback.h"
#include "stream/feedback_check.h"
#include "stream/receipt.h"
#include "stream/sender_state.h"

namespace shoestring {
namespace {

// A residual for each tensor of a packet. Those of new names are not yet in the Sender's state.
struct PacketResiduals {
  PacketResiduals(SenderState& state, const Tensors& tensors) {
    for (const Tensor& tensor : tensors.items) {
      const auto found = state.names.find(tensor.name);
      if (found == state.names.end()) {
        places.push_back(state.residuals.size() + added.size());
        all.push_back(&added.emplace_back(tensor));
        continue;
      }
      Residual& residual = state.residuals[found->second];
      if (!is_extra_state(tensor.name) && !have_same_layout(tensor, residual.tensor())) {
        throw Error(
            describe_mismatch(tensor, residual.tensor(), "in this Sender's earlier packets") +
            "; use a new Sender");
      }
      places.push_back(found->second);
      all.push_back(&residual);
    }
    check_tensor_count(state.residuals.size() + added.size());
  }

  std::vector<Residual*> all;
  std::vector<size_t> places;  // that they will have in the state
  std::deque<Residual> added;
};

// Keeps what the packet lacks, and its receipt. Returns its error. If this throws, nothing has
// changed.
double record_packet(SenderState& state, ByteSpan packet, const IndexedBase* base,
                     Feedback& feedback, PacketResiduals& residuals) {
  const Decoder decoder(packet, {base, state.options.threads});
  const std::vector<CodedTile> tiles = decoder.open_tiles(SparseTiles::kNone);
  ReceiptWriter receipt(checksum_of(packet), decoder, tiles, residuals.places);
  ErrorMeter meter(feedback.packer().jobs(), decoder, tiles);
  const TileObserver observer{
      [&](size_t i) { return receipt.needs(i) || meter.needs(i); },
      [&](size_t i, const DecodedTile& decoded) {
        if (receipt.needs(i)) receipt.record(i, decoded);
        if (meter.needs(i))
          meter.measure(i, [&](const Run& run, Block& /*scratch*/) { return decoded[run]; });
      }};
  feedback.reserve(decoder);

  constexpr uint64_t kToGrowTheTables = 512;  // for each name
  Commit commit(decoder.working_bytes(tiles) + receipt.most_bytes() +
                (kToGrowTheTables * state.residuals.size()));
  feedback.update_residuals(commit, tiles, observer);
  for (Residual& residual : residuals.added) {
    commit.run([&] {
      state.names.try_emplace(residual.tensor().name, state.residuals.size());
      state.residuals.push_back(std::move(residual));
    });
  }
  commit.run([&] { state.receipts.push_back(std::move(receipt.receipt())); });
  return meter.relative_error();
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

}  // namespace

struct Sender::State : SenderState {
  explicit State(SenderState state) : SenderState(std::move(state)) { check_options(options); }

  FeedbackCheck check;
  double error = 0;
  ForkSafeMutex mutex;
};

Sender::Sender(const PackOptions& options)
    : state_(std::make_unique<State>(SenderState{options})) {}
Sender::Sender(Sender&&) noexcept = default;
Sender& Sender::operator=(Sender&&) noexcept = default;
Sender::~Sender() = default;

Bytes Sender::pack(const Tensors& tensors, const BaseRef& base, const Extras& extras) {
  Bytes packet;
  pack_into(resizing(packet), tensors, base, extras);
  return packet;
}

void Sender::pack_into(const PacketAllocator& allocate, const Tensors& tensors, const BaseRef& base,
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
  const PackOptions& options = state_->options;
  PacketResiduals residuals(*state_, named);
  std::vector<TensorJob> jobs = make_jobs(named, opened.get(), options.roles, options.policy);
  for (TensorJob& job : jobs) job.reports_error = true;
  Feedback feedback(std::move(jobs), residuals.all, header_for(named, opened.get()),
                    Budget(options).cap(named.items), options);
  FeedbackCheck check = state_->check.after(feedback.packer().jobs(), FeedbackSetting::kOn);
  const ByteSpan packet = feedback.packer().write(extras, allocate);
  state_->error = record_packet(*state_, packet, opened.get(), feedback, residuals);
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
  add_back(std::move(read), *found, state_->residuals, state_->options.threads);
  receipts.erase(std::next(found).base());
}

double Sender::error() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->error;
}

Tensors Sender::residuals() const {
  const std::scoped_lock lock(state_->mutex);
  Tensors views;
  for (const Residual& residual : state_->residuals) {
    if (!residual.is_open()) continue;
    Tensor& view = views.items.emplace_back(residual.tensor());
    if (view.dtype == value_type(view.dtype)) view.dtype = residual.real_type();
    view.data = residual.bytes().data();
  }
  return copy_of(views);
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
