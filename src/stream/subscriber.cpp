#include "shoestring/subscriber.h"

#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/text.h"
#include "shoestring/error.h"
#include "stream/replay.h"

namespace shoestring {
namespace {

// Tensors that have been equal all along share one of these.
struct Held {
  explicit Held(const Tensor& like) : tensor(allocate_tensors({{like}}).items[0]) {
    const Tiling tiling(like.dtype, like.shape);
    for (size_t i = 0; i < tiling.size(); ++i) marks.emplace_back(tiling[i]).mark_all();
  }

  Tensor tensor;
  std::vector<Marks> marks;  // for each tile
  bool is_new = true;        // It counts as changed even if it is empty.
};

// The marked elements, ascending. Tiles lie side by side, and a complex element is two values.
std::vector<uint64_t> marked_elements(const Held& held) {
  const int shift = held.tensor.dtype == value_type(held.tensor.dtype) ? 0 : 1;
  std::vector<uint64_t> elements;
  size_t count = 0;
  for (const Marks& marks : held.marks) count += marks.count();
  elements.reserve(count);
  size_t band = 0;
  for (const Marks& marks : held.marks) {
    if (marks.tile().first_column() == 0) band = elements.size();
    const size_t middle = elements.size();
    const Cells cells(marks.tile());
    for (const uint32_t offset : marks.offsets())
      elements.push_back(cells.position(offset) >> shift);
    std::inplace_merge(elements.data() + band, elements.data() + middle,
                       elements.data() + elements.size());
  }
  elements.erase(std::ranges::unique(elements).begin(), elements.end());
  return elements;
}

}  // namespace

struct Subscriber::State {
  // Whether the replica can stay in its memory, so that a full copy changes only what differs.
  bool fits(const Tensors& layout, std::span<const size_t> wanted) const {
    return std::ranges::equal(places, wanted, [&](size_t own, size_t other) {
      const Tensor& tensor = version.layout.items[own];
      return tensor.name == layout.items[other].name &&
             have_same_layout(tensor, layout.items[other]);
    });
  }

  // What holds each wanted tensor on this route. Tensors that it tells apart get their own memory.
  std::vector<std::shared_ptr<Held>> hold(const Replay& replay, std::span<const size_t> wanted) {
    const Tensors& layout = replay.result().layout;
    const bool stays = fits(layout, wanted);
    std::map<const Held*, std::map<Replay::Key, std::shared_ptr<Held>>> groups;
    std::vector<std::shared_ptr<Held>> next;
    for (size_t i = 0; i < wanted.size(); ++i) {
      auto& group = groups[stays ? held[i].get() : nullptr];
      std::shared_ptr<Held>& own = group[replay.key_of(wanted[i])];
      if (!own && !stays) own = std::make_shared<Held>(layout.items[wanted[i]]);
      if (!own && group.size() == 1) own = held[i];
      if (!own) {
        own = std::make_shared<Held>(*held[i]);
        own->tensor = copy_of({{own->tensor}}).items[0];
      }
      next.push_back(own);
    }
    return next;
  }

  const std::string& name(size_t i) const { return version.layout.items[places[i]].name; }

  UnpackOptions options;
  Version version{};
  std::vector<size_t> places{};               // in the layout, of the tensors that it follows
  std::vector<std::shared_ptr<Held>> held{};  // for each of those
  NameIndex index{};
};

Subscriber::Subscriber(const UnpackOptions& options) : state_(new State{options}) {
  check_threads(options.threads);
}
Subscriber::Subscriber(Subscriber&&) noexcept = default;
Subscriber& Subscriber::operator=(Subscriber&&) noexcept = default;
Subscriber::~Subscriber() = default;

std::optional<uint64_t> Subscriber::fingerprint() const { return state_->version.fingerprint; }

void Subscriber::follow(Packets route, const Followed& followed) {
  State& state = *state_;
  const Replay replay(route, state.version, state.options);
  State next{state.options, {replay.result().layout}};
  next.places = replay.has_full_copy() ? replay.find(followed) : state.places;
  next.held = state.hold(replay, next.places);

  std::map<const Held*, size_t> firsts;
  std::vector<size_t> places;
  std::vector<Held*> targets;
  for (size_t i = 0; i < next.held.size(); ++i) {
    next.index.emplace(next.name(i), i);
    if (!firsts.emplace(next.held[i].get(), i).second) continue;
    places.push_back(next.places[i]);
    targets.push_back(next.held[i].get());
  }
  state = std::move(next);
  replay.for_each_tile(places, [&](size_t i, const TileSteps& steps) {
    steps.advance(WritableValues(targets[i]->tensor), targets[i]->marks[steps.index]);
  });
  state.version.fingerprint = replay.result().fingerprint;
}

Tensors Subscriber::view() const {
  Tensors tensors;
  for (size_t i = 0; i < state_->held.size(); ++i)
    tensors.items.emplace_back(state_->held[i]->tensor).name = state_->name(i);
  return tensors;
}

std::vector<std::string> Subscriber::changed() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < state_->held.size(); ++i) {
    const Held& held = *state_->held[i];
    if (held.is_new || std::ranges::any_of(held.marks, &Marks::any))
      names.push_back(state_->name(i));
  }
  return names;
}

Tensor Subscriber::changes(const std::string& name) const {
  const auto found = state_->index.find(name);
  if (found == state_->index.end()) throw Error("no tensor " + quote(name) + " is followed");
  const Held& held = *state_->held[found->second];
  Tensor sparse{name, held.tensor.dtype, held.tensor.shape};
  const auto elements = std::make_shared<const std::vector<uint64_t>>(marked_elements(held));
  sparse.positions = elements;
  sparse = allocate_tensors({{sparse}}).items[0];
  const size_t parts = count_values(sparse.dtype, {});
  with_word(size_of(value_type(sparse.dtype)), [&]<class Word>(Word) {
    uint8_t* values = writable(sparse);
    for (size_t i = 0; const uint64_t element : *elements) {
      for (size_t part = 0; part < parts; ++part)
        store(load<Word>(held.tensor.data, (element * parts) + part), values, i++);
    }
  });
  return sparse;
}

void Subscriber::mark_read() {
  for (const std::shared_ptr<Held>& held : state_->held) {
    held->is_new = false;
    std::ranges::for_each(held->marks, &Marks::clear);
  }
}

void Subscriber::mark_all_changed() {
  for (const std::shared_ptr<Held>& held : state_->held) {
    held->is_new = true;
    std::ranges::for_each(held->marks, &Marks::mark_all);
  }
}

}  // namespace shoestring
