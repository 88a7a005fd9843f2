#include "stream/publisher_state.h"

#include <algorithm>
#include <ranges>

#include "base/overlap.h"
#include "packet/envelope.h"
#include "packet/fields.h"
#include "packet/read.h"

namespace shoestring {
namespace {

constexpr Envelope kEnvelope{"SHOP", 1, "Publisher state"};

enum Flags : uint8_t { kHasFeedback = 1, kIsList = 2, kSharesValues = 8, kCasts = 16 };

}  // namespace

Bytes save_state(const PublisherState& state) {
  const Bytes sender = save_state(state.sender);
  ByteWriter out;
  kEnvelope.begin(out);
  const std::vector<Tensor>& replica = state.replica.items;
  const std::vector<size_t> firsts = find_first_views(replica);
  const bool shares = !std::ranges::equal(firsts, std::views::iota(size_t{0}, firsts.size()));
  out.byte((state.error_feedback ? kHasFeedback : 0) | (state.replica.is_list ? kIsList : 0) |
           (shares ? kSharesValues : 0) | (state.casts ? kCasts : 0));
  out.varint(state.most_patches);
  write_extras(out, state.extras);

  constexpr size_t kLength = varint_size(UINT64_MAX);
  size_t size = out.bytes().size() + sender.size() + (2 * kLength) + kChecksumSize;
  for (size_t i = 0; i < replica.size(); ++i)
    size += (firsts[i] == i ? replica[i].nbytes() : 0) + (2 * kLength);
  for (const Patch& patch : state.history) size += kLength + patch.packet.size();
  out.reserve(size);
  out.sized(sender);
  for (size_t i = 0; i < replica.size(); ++i) {
    if (shares) out.varint(firsts[i]);
    if (firsts[i] == i) out.raw({writable(replica[i]), replica[i].nbytes()});
  }
  for (const size_t first : state.ties) out.varint(first);
  out.varint(state.history.size());
  for (const Patch& patch : state.history) out.sized(patch.packet);
  return sealed(std::move(out));
}

PublisherState load_publisher_state(ByteSpan saved) {
  ByteReader in = kEnvelope.open(saved);
  const uint8_t flags = in.byte();
  if ((flags & ~(kHasFeedback | kIsList | kSharesValues | kCasts)) != 0)
    throw_newer("Publisher flags " + std::to_string(flags));
  PublisherState state{{}, (flags & kHasFeedback) != 0, in.varint(), (flags & kCasts) != 0};
  state.extras = read_extras(in);
  state.sender = load_state(in.sized());

  Tensors views{.is_list = (flags & kIsList) != 0};
  const auto read_earlier = [&](size_t index) {
    const size_t first = in.varint();
    if (first > index || !have_same_layout(views.items[first], views.items[index]))
      throw_malformed("a tensor is tied to one that is not like it");
    return first;
  };
  for (const Residual& residual : state.sender.residuals) {
    const size_t index = views.items.size();
    Tensor& view = views.items.emplace_back(residual.tensor());
    const size_t first = (flags & kSharesValues) != 0 ? read_earlier(index) : index;
    view.data = first == index ? in.raw(view.nbytes()).data() : views.items[first].data;
  }
  for (size_t i = 0; i < views.items.size(); ++i) {
    Tensor& view = views.items[i];
    const Tensor& first = views.items[state.ties.emplace_back(read_earlier(i))];
    if (are_equal(Values(first), Values(view), count_values(view.dtype, view.shape)))
      view.data = first.data;
  }
  state.replica = copy_of(views);
  for (size_t left = in.count(); left > 0; --left) {
    const ByteSpan packet = in.sized();
    const std::optional<BaseId> base = read_packet(packet).header.base;
    if (!base) throw_malformed("a patch has no base");
    state.history.push_back({base->fingerprint, {packet.begin(), packet.end()}});
  }
  in.expect_end();
  return state;
}

}  // namespace shoestring
