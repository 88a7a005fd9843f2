// An input is a saved Sender or Publisher. Its checksums are put right, and what loads is used.
#include <algorithm>

#include "base/tensor.h"
#include "fuzz.h"
#include "packet/envelope.h"
#include "stream/sender_state.h"

namespace shoestring {
namespace {

constexpr uint64_t kMostBytes = 1 << 13;  // of a model that is worth packing

// A Publisher holds a Sender and packets. Each starts with a like magic, after its length.
void seal_inner(std::span<uint8_t> bytes) {
  const std::string_view text = as_text(bytes);
  for (size_t at = text.find("SHO", 2); at != std::string_view::npos;
       at = text.find("SHO", at + 1)) {
    for (const size_t digits : {size_t{2}, size_t{1}}) {
      ByteReader in(bytes.subspan(at - digits));
      ByteSpan inner;
      if (is_accepted([&] { inner = in.sized(); }) && inner.data() == &bytes[at] &&
          inner.size() >= kChecksumSize) {
        seal(bytes.subspan(at, inner.size()));
        break;
      }
    }
  }
}

// Tensors of those names and layouts, whose values are finite in every dtype. None if too large.
Tensors model_like(Tensors like) {
  uint64_t nbytes = 0;
  for (const Tensor& tensor : like.items) nbytes += std::min(tensor.nbytes(), kMostBytes);
  if (nbytes >= kMostBytes) return {};
  Tensors model = allocate_tensors(std::move(like));
  for (const Tensor& tensor : model.items) {
    for (size_t i = 0; i < tensor.nbytes(); ++i) {
      writable(tensor)[i] = static_cast<uint8_t>((i * i * 37) % 61);
    }
  }
  return model;
}

void use_sender(ByteSpan saved) {
  Sender sender = Sender::load(saved);
  const Bytes again = sender.save();
  require(Sender::load(again).save() == again, "a Sender loads as it was saved");

  SenderState state = load_state(saved);
  Tensors like;
  for (const Residual& residual : state.residuals) like.items.push_back(residual.tensor());
  const Tensors model = model_like(like);
  const Bytes packet = sender.pack(model);
  require(is_accepted([&] { unpack(packet); }), "a loaded Sender's packet unpacks");

  // The loaded receipts are of packets that are gone, so they are made to stand for this one.
  for (Receipt& receipt : state.receipts) receipt.checksum = checksum_of(packet);
  Sender::load(save_state(state)).reclaim(packet);
}

void use_publisher(ByteSpan saved) {
  Publisher publisher = Publisher::load(saved);
  const Bytes again = publisher.save();
  require(Publisher::load(again).save() == again, "a Publisher loads as it was saved");

  const Tensors receiver = publisher.replica();
  const Bytes patch = publisher.publish(model_like(receiver));
  require(is_accepted([&] { shoestring::apply(patch, receiver); }) &&
              fingerprint(receiver) == publisher.fingerprint(),
          "a loaded Publisher's patch brings a receiver to its replica");
  publisher.catch_up(std::nullopt);
}

}  // namespace

void fuzz(ByteSpan input) {
  Bytes saved(input.begin(), input.end());
  seal_inner(saved);
  if (saved.size() >= kChecksumSize) seal(saved);
  (as_text(saved).starts_with("SHOP") ? use_publisher : use_sender)(saved);
}

}  // namespace shoestring
