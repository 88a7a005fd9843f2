#include "exchange/publisher_state.h"

#include <algorithm>

#include "packet/envelope.h"
#include "packet/fields.h"
#include "packet/read.h"

namespace shoestring {
namespace {

constexpr Envelope kEnvelope{"SHOP", 1, "Publisher state"};

enum Flags : uint8_t { kHasFeedback = 1, kIsList = 2 };

}  // namespace

Bytes save_state(const PublisherState& state) {
  const Bytes sender = save_state(state.sender);
  ByteWriter out;
  kEnvelope.begin(out);
  out.byte((state.error_feedback ? kHasFeedback : 0) | (state.replica.is_list ? kIsList : 0));
  out.varint(state.most_patches);
  write_extras(out, state.extras);

  constexpr size_t kLength = varint_size(UINT64_MAX);
  size_t size = out.bytes().size() + sender.size() + (2 * kLength) + kChecksumSize;
  for (const Tensor& tensor : state.replica.items) size += tensor.nbytes() + kLength;
  for (const Patch& patch : state.history) size += kLength + patch.packet.size();
  out.reserve(size);
  out.sized(sender);
  for (const Tensor& tensor : state.replica.items) out.raw({writable(tensor), tensor.nbytes()});
  for (const size_t first : state.ties) out.varint(first);
  out.varint(state.history.size());
  for (const Patch& patch : state.history) out.sized(patch.packet);
  return sealed(std::move(out));
}

PublisherState load_publisher_state(ByteSpan saved) {
  ByteReader in = kEnvelope.open(saved);
  const uint8_t flags = in.byte();
  if (flags > (kHasFeedback | kIsList)) throw_newer("Publisher flags " + std::to_string(flags));
  PublisherState state{{}, (flags & kHasFeedback) != 0, in.varint()};
  state.extras = read_extras(in);
  state.sender = load_state(in.sized());

  Tensors views{.is_list = (flags & kIsList) != 0};
  for (const Residual& residual : state.sender.residuals) {
    Tensor& view = views.items.emplace_back(residual.tensor());
    view.data = in.raw(view.nbytes()).data();
  }
  state.replica = copy_of(views);
  for (const Tensor& tensor : views.items) {
    const size_t first = state.ties.emplace_back(in.varint());
    if (first >= state.ties.size() || views.items[first].dtype != tensor.dtype ||
        views.items[first].shape != tensor.shape) {
      throw_malformed("a tensor is tied to one that is not like it");
    }
  }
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
