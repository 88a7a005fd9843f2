// Keeping many replicas of one model in step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/packet.h"
#include "shoestring/route.h"
#include "shoestring/tensor.h"

namespace shoestring {

struct PublishOptions {
  PackOptions pack{};
  // Set this if each model is computed from the replica, as in federated rounds: what a patch
  // missed is then added to the next. If it is computed from the exact model before it, the
  // difference from the replica holds that already, and feedback would count it twice.
  // Unset is as false, but `publish` then throws Error if the models are seen to follow the
  // replica.
  std::optional<bool> error_feedback{};
  // The most patches that are kept for `catch_up`. Old ones also go once they outweigh the model.
  size_t history = 64;
  // Floats of 16 bits or more are cast to this as they are read. The scales of quantized weights
  // are not, nor are the tensors in `uncast`.
  std::optional<DType> dtype{};
  std::vector<std::string> uncast{};
};

// Makes patches for receivers that all hold its replica, bit for bit. They take each with `apply`
// or `unpack`. Calls from several threads take turns.
class Publisher {
 public:
  // Copies `initial`. Throws Error.
  explicit Publisher(const Tensors& initial, const PublishOptions& options = {});
  Publisher(Publisher&&) noexcept;
  Publisher& operator=(Publisher&&) noexcept;
  ~Publisher();

  // A patch that moves the replica towards `model`, or with no budget onto it. A tensor that
  // `model` leaves out stays, or follows one that it was tied to in `initial`. Throws as `pack`
  // does, and with error feedback as `Sender::pack` does.
  Bytes publish(const Tensors& model, const Extras& extras = {});
  // The same, written to memory from `allocate`, as by `pack_into`.
  void publish_into(const PacketAllocator& allocate, const Tensors& model,
                    const Extras& extras = {});

  // As `Sender::error`: how far the latest patch has left the replica from its model, as a share of
  // how far it was before.
  double error() const;

  // A copy of what every receiver holds now, and its fingerprint.
  Tensors replica() const;
  uint64_t fingerprint() const;
  // The replica itself, to read. The next `publish` changes its values.
  Tensors view() const;

  // The packets that bring a receiver with this fingerprint up to date, in order: the patches that
  // it missed, or else one full copy, whichever is smaller. A new receiver has no fingerprint.
  std::vector<Bytes> catch_up(std::optional<uint64_t> fingerprint) const;

  // One exact patch to the replica, from where a route ends that starts with a full copy. It has
  // the latest extras, and no extra state. Throws as `Subscriber::follow` does.
  Bytes patch_from(Packets route) const;

  // Makes the replica what such a route leads to, so that the next patch goes on from there. It
  // forgets its history. Throws as `InPlaceSubscriber::prepare` does.
  void resume(Packets route);

  // The options (but for `threads`) and all state. A loaded Publisher goes on to write the same
  // patches. `load` throws CorruptPacket and Unsupported.
  Bytes save() const;
  static Publisher load(ByteSpan saved, int threads = 1);

 private:
  struct State;
  explicit Publisher(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shoestring
