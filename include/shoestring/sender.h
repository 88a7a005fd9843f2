// Packing with error feedback.
#pragma once

#include <memory>

#include "shoestring/base.h"
#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/packet.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Packs one update after another. What a packet could not carry stays behind as a residual and is
// added to the next update of that name, so over time everything gets through.
//
// It suits updates that are computed from what the receiver holds, such as gradients or federated
// rounds. Integers and running statistics have no residual. Calls from several threads take turns.
class Sender {
 public:
  // Throws Error if the options contradict each other.
  explicit Sender(const PackOptions& options = {});
  Sender(Sender&&) noexcept;
  Sender& operator=(Sender&&) noexcept;
  ~Sender();

  // As the free functions, but these throw NonFinite if a value that differs from the base is not
  // finite. They throw Error if a name comes back with another dtype or shape, or if the tensors
  // are seen not to follow the base, so that the residual counts twice.
  Bytes pack(const Tensors& tensors, const BaseRef& base = {}, const Extras& extras = {});
  void pack_into(const PacketAllocator& allocate, const Tensors& tensors, const BaseRef& base = {},
                 const Extras& extras = {});

  // Says that `packet` never counted: its changes go back into the residual. The latest packet can
  // always be reclaimed, and up to 15 before it while their records are small.
  //
  // Throws CorruptPacket, and Error for a packet that is foreign, too old or already reclaimed.
  void reclaim(ByteSpan packet);

  // How far the latest packet decodes from its tensors, as a share of how far those were from the
  // base. Both are Euclidean distances over the floating-point tensors, without running statistics
  // and scalars. It may exceed 1, since a packet also carries the residual, and is infinite if that
  // is all it carries. It is 0 until a packet is made, and is not saved.
  double error() const;

  // A copy of each residual by name, as float32 or float64, or as complex.
  Tensors residuals() const;

  // Sets the budget and the rest for later packets. The residual stays. Throws as the constructor.
  void set_options(const PackOptions& options);

  // The options (but for `threads`) and all state. A loaded Sender goes on to write the same
  // packets. `load` throws CorruptPacket and Unsupported.
  Bytes save() const;
  static Sender load(ByteSpan saved, int threads = 1);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Error feedback for a caller that keeps the residual itself. Each of `sums` is an update plus the
// last residual. This packs them, and overwrites them with the next residual. So they must be
// writable, row-major float32 or float64, and must not overlap.
//
// Throws as `pack` does, and NonFinite. They are then as they were.
Bytes pack_and_subtract(const Tensors& sums, const PackOptions& options);

}  // namespace shoestring
