#include "shoestring/publisher.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/dtype.h"
#include "base/fork_safe_mutex.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/text.h"
#include "codecs/lossless/lossless.h"
#include "decode/overwrite.h"
#include "encode/packer.h"
#include "policy/roles.h"
#include "policy/rule.h"
#include "shoestring/error.h"
#include "stream/cast.h"
#include "stream/change_log.h"
#include "stream/error_meter.h"
#include "stream/feedback.h"
#include "stream/feedback_check.h"
#include "stream/merge.h"
#include "stream/publisher_state.h"
#include "stream/replay.h"

namespace shoestring {
namespace {

PublisherState start(const Tensors& initial, const PublishOptions& options) {
  check_options(options.pack);
  PublisherState state{{options.pack},
                       options.error_feedback.value_or(false),
                       options.history,
                       options.dtype.has_value()};
  const Tensors named = checked(initial);
  check_keys(options.pack.policy, [&] { return named.items; });
  assign_roles(options.pack.roles, named, nullptr);  // for its errors
  std::ranges::for_each(named.items, check_dense);
  const DefaultFloatMode mode;
  state.replica = cast_copy_of(named, options);
  for (const Tensor& tensor : checked(state.replica).items)
    state.sender.residuals.emplace_back(tensor);
  state.ties = find_first_views(state.replica.items);
  for (size_t i = 0; i < state.ties.size(); ++i) {
    if (is_extra_state(named.items[i].name) || is_extra_state(named.items[state.ties[i]].name))
      state.ties[i] = i;
  }
  return state;
}

[[noreturn]] void refuse(const Tensor& tensor) {
  throw WrongBase("the replica has no tensor " + quote(tensor.name) + " of " +
                  describe(tensor.dtype, tensor.shape) +
                  "; for another model, start a new Publisher");
}

// A size that a full copy is far from going under: half of what samples of it suggest.
double least_full_copy(const Tensors& replica) {
  std::set<double> floors;  // Equal tensors travel once, and have equal floors.
  for (const Tensor& tensor : replica.items) {
    const Tiling tiling(tensor.dtype, tensor.shape);
    const Update update{{value_type(tensor.dtype)}, Values(tensor)};
    double floor = 0;
    for (size_t i = 0; i < tiling.size(); ++i) floor += lossless_floor(update, tiling[i]);
    floors.insert(floor);
  }
  double sum = 0;
  for (const double floor : floors) sum += floor;
  return sum / 2;
}

}  // namespace

struct Publisher::State : PublisherState {
  explicit State(PublisherState state)
      : PublisherState(std::move(state)), base(open_base(&replica, threads())) {
    check_options(sender.options);
  }

  int threads() const { return sender.options.threads; }

  // For each of the replica's tensors, the one in `model` that it is to become, or nullptr.
  std::vector<const Tensor*> assign(const Tensors& model) const {
    base->check_form(model.is_list);
    std::vector<const Tensor*> sources(ties.size());
    std::vector<const Tensor*> sources_by_tie(ties.size());
    std::vector<size_t> unknown;
    for (size_t i = 0; i < model.items.size(); ++i) {
      const Tensor& tensor = model.items[i];
      check_dense(tensor);
      const std::optional<size_t> slot = base->find(tensor.name);
      if (!slot) {
        unknown.push_back(i);
        continue;
      }
      const Tensor& held = (*base)[*slot];
      const bool fits =
          tensor.shape == held.shape &&
          (tensor.dtype == held.dtype || (casts && can_cast(tensor.dtype, held.dtype)));
      if (!fits && !is_extra_state(tensor.name)) refuse(tensor);
      const size_t place = base->position(*slot);
      sources[place] = &tensor;
      if (!is_extra_state(tensor.name)) sources_by_tie[ties[place]] = &tensor;
    }
    if (!unknown.empty()) check_tied(model, unknown);
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i] == nullptr) sources[i] = sources_by_tie[ties[i]];
    }
    return sources;
  }

  // For a cap: each tensor that is cast gives way to its twin in the replica.
  std::vector<Tensor> as_published(const Tensors& model) const {
    std::vector<Tensor> tensors;
    for (const Tensor& tensor : model.items) {
      const std::optional<size_t> slot = base->find(tensor.name);
      if (casts && !slot) continue;  // It is a second name.
      tensors.push_back(casts && !is_extra_state(tensor.name) ? (*base)[*slot] : tensor);
    }
    return tensors;
  }

  // A name that the replica lacks may only be a second name for a tensor that it has.
  void check_tied(const Tensors& model, std::span<const size_t> unknown) const {
    const std::vector<size_t> firsts = find_ties(model.items);
    std::set<size_t> known;
    for (size_t i = 0; i < firsts.size(); ++i) {
      if (base->find(model.items[i].name)) known.insert(firsts[i]);
    }
    for (const size_t i : unknown) {
      if (model.is_list || !known.contains(firsts[i])) refuse(model.items[i]);
    }
  }

  // The replica, with memory of their own for tied tensors that this patch tells apart. Nothing if
  // there are none.
  std::optional<Tensors> untied(const Packet& packet) const {
    const std::vector<size_t> firsts = find_first_views(replica.items);
    std::optional<Tensors> apart;
    for (size_t i = 0; i < firsts.size(); ++i) {
      if (are_alike(packet, firsts[i], i)) continue;
      if (!apart) apart = replica;
      apart->items[i] = copy_of({{replica.items[i]}}).items[0];
    }
    return apart;
  }

  // Packs the jobs, and has the replica take the patch. If this throws, nothing has changed.
  void pack_and_take(Packer& packer, Feedback* feedback, const ChangeLog& log, const Extras& extras,
                     const PacketAllocator& allocate) {
    FeedbackCheck next_check = check.after(packer.jobs(), setting);
    std::span<uint8_t> bytes;
    packer.write(extras, [&](size_t nbytes) { return bytes = allocate(nbytes); });
    take(bytes, packer.jobs(), feedback, log);
    check = std::move(next_check);
  }

  // The replica takes the patch as any receiver does, but for the exact changes in the log. The
  // patch then gets the fingerprint of its result.
  void take(std::span<uint8_t> bytes, std::span<const TensorJob> jobs, Feedback* feedback,
            const ChangeLog& log) {
    Packet packet = read_packet(bytes);
    const std::optional<Tensors> apart = untied(packet);
    const auto own_base = open_base(apart ? &*apart : nullptr, threads());
    const IndexedBase& target = apart ? *own_base : *base;
    const Decoder decoder(std::move(packet), {&target, threads()});
    Overwrite overwrite(decoder, target, [&](const CodedTile& coded) {
      return log.find(decoder.entries()[coded.entry].source, coded.tile);
    });
    ErrorMeter meter(jobs, decoder, overwrite.tiles());
    if (feedback != nullptr) feedback->reserve(decoder);

    // Extra state may have changed its layout, which writing in place cannot follow.
    Tensors next = apart.value_or(replica);
    std::map<size_t, Residual> emptied;
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (!is_extra_state(jobs[i].entry.tensor.name)) continue;
      next.items[i] = copy_of({{jobs[i].entry.tensor}}).items[0];
      emptied.emplace(i, next.items[i]);
    }
    Extras latest_extras = decoder.header().extras;
    Patch patch{base->id().fingerprint, Bytes(most_patches > 0 ? bytes.size() : 0)};

    const std::span<const CodedTile> tiles = overwrite.tiles();
    Commit commit(decoder.working_bytes(tiles));
    if (feedback != nullptr) feedback->update_residuals(commit, tiles);
    overwrite.write(commit);
    commit.for_each(tiles.size(), threads_for(values_in(tiles), threads()), [&](size_t i) {
      if (!meter.needs(i)) return;
      const Values held(next.items[tiles[i].entry]);
      meter.measure(i, [&](const Run& run, Block& scratch) {
        return held.read(run.position, run.count, scratch);
      });
    });
    error = meter.relative_error();
    commit.run([&] { base = open_base(&next, commit.threads(threads())); });
    set_result(bytes, base->id().fingerprint);
    std::copy_n(bytes.begin(), patch.packet.size(), patch.packet.begin());
    commit.run([&] { history.push_back(std::move(patch)); });
    replica = std::move(next);
    for (auto& [i, residual] : emptied) sender.residuals[i] = std::move(residual);
    extras = std::move(latest_extras);
    release(copy);
    forget_old_patches();
  }

  uint64_t nbytes() const {
    uint64_t sum = 0;
    for (const Tensor& tensor : replica.items) sum += tensor.nbytes();
    return sum;
  }

  // Patches that outweigh the model would never be chosen over a full copy.
  void forget_old_patches() {
    const uint64_t room = nbytes() + (64 << 10);  // with a tiny model's headers
    uint64_t held = 0;
    for (const Patch& kept : history) held += kept.packet.size();
    for (; history.size() > most_patches || held > room; history.pop_front()) {
      held -= history.front().packet.size();
    }
  }

  const Bytes& full_copy() {
    if (!copy.empty()) return copy;
    const DefaultFloatMode mode;
    const PackOptions options{.threads = threads()};
    Header header = header_for(base->tensors(), nullptr);
    header.result = base->id().fingerprint;
    Bytes packet;
    Packer(make_jobs(base->tensors(), nullptr, options.roles, options.policy), std::move(header),
           std::nullopt, options)
        .write(extras, resizing(packet));
    return copy = std::move(packet);
  }

  std::shared_ptr<const IndexedBase> base;  // the replica
  Bytes copy;                               // of the replica, once a receiver has needed it
  FeedbackSetting setting = error_feedback ? FeedbackSetting::kOn : FeedbackSetting::kOff;
  FeedbackCheck check;
  double error = 0;
  ForkSafeMutex mutex;
};

Publisher::Publisher(const Tensors& initial, const PublishOptions& options)
    : Publisher(std::make_unique<State>(start(initial, options))) {
  if (!options.error_feedback) state_->setting = FeedbackSetting::kOffByDefault;
}
Publisher::Publisher(std::unique_ptr<State> state) : state_(std::move(state)) {}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

Bytes Publisher::publish(const Tensors& model, const Extras& extras) {
  Bytes patch;
  publish_into(resizing(patch), model, extras);
  return patch;
}

void Publisher::publish_into(const PacketAllocator& allocate, const Tensors& model,
                             const Extras& extras) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const DefaultFloatMode mode;
  const Tensors given = checked(model);
  const std::vector<const Tensor*> sources = state.assign(given);
  Tensors all = state.base->tensors();
  std::vector<Residual*> residuals(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] == nullptr) continue;
    // A tensor that is cast keeps the replica's place here, and its job gets its values.
    if (sources[i]->dtype == all.items[i].dtype || is_extra_state(all.items[i].name)) {
      all.items[i] = *sources[i];
      all.items[i].name = state.base->tensors().items[i].name;
    }
    residuals[i] = &state.sender.residuals[i];
  }
  const PackOptions& options = state.sender.options;
  const Budget budget(options);
  std::vector<TensorJob> jobs = make_jobs(all, state.base.get(), options.roles, options.policy);
  cast_sources(sources, jobs);
  const std::optional<uint64_t> cap = budget.cap(state.as_published(given));
  ChangeLog log;
  if (!budget.is_set()) log.attach(jobs, (state.nbytes() / 12) + (4 << 20));
  // An exact patch has no error, and measuring would slow it down.
  const bool may_be_lossy =
      budget.is_set() || std::ranges::any_of(jobs, &Recipe::is_named, &TensorJob::recipe);
  for (TensorJob& job : jobs) job.reports_error = may_be_lossy;

  Header header = header_for(all, state.base.get());
  header.result = 0;
  if (state.error_feedback) {
    Feedback feedback(std::move(jobs), std::move(residuals), std::move(header), cap, options);
    state.pack_and_take(feedback.packer(), &feedback, log, extras, allocate);
  } else {
    Packer packer(std::move(jobs), std::move(header), cap, options);
    state.pack_and_take(packer, nullptr, log, extras, allocate);
  }
}

double Publisher::error() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->error;
}

Tensors Publisher::replica() const {
  const std::scoped_lock lock(state_->mutex);
  return copy_of(state_->replica);
}

Tensors Publisher::view() const { return state_->replica; }

uint64_t Publisher::fingerprint() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->base->id().fingerprint;
}

std::vector<Bytes> Publisher::catch_up(std::optional<uint64_t> fingerprint) const {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  if (fingerprint == state.base->id().fingerprint) return {};
  uint64_t nbytes = 0;
  for (auto first = state.history.end(); first != state.history.begin();) {
    nbytes += (--first)->packet.size();
    if (first->base != fingerprint) continue;
    if (static_cast<double>(nbytes) > least_full_copy(state.replica) &&
        nbytes > state.full_copy().size()) {
      break;
    }
    std::vector<Bytes> packets;
    for (; first != state.history.end(); ++first) packets.push_back(first->packet);
    return packets;
  }
  return {state.full_copy()};
}

Bytes Publisher::patch_from(Packets route) const {
  const std::scoped_lock lock(state_->mutex);
  return patch_between(route, *state_->base, state_->extras, state_->threads());
}

void Publisher::resume(Packets route) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const UnpackOptions options{UnpackOptions().max_decoded_bytes + state.nbytes(), state.threads()};
  const Tensors theirs = Replay(route, {}, options).result().layout;
  state.base->check_form(theirs.is_list);
  const NameIndex index = index_names(theirs);
  for (const Tensor& own : layout_of(state.base->tensors()).items) {
    if (!index.contains(own.name))
      throw WrongBase("no tensor " + quote(own.name) + " is published");
  }
  InPlaceSubscriber follower(options);
  follower.prepare(state.replica, route);
  const Uninterrupted to_the_end;
  follower.apply(state.replica);
  state.base = open_base(&state.replica, state.threads());
  state.history.clear();
  release(state.copy);
}

Bytes Publisher::save() const {
  const std::scoped_lock lock(state_->mutex);
  return save_state(*state_);
}

Publisher Publisher::load(ByteSpan saved, int threads) {
  PublisherState state = load_publisher_state(saved);
  state.sender.options.threads = threads;
  return Publisher(std::make_unique<State>(std::move(state)));
}

}  // namespace shoestring
