// Following a Publisher's model, or a part of it, over any number of patches at once.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoestring/options.h"
#include "shoestring/route.h"
#include "shoestring/tensor.h"

namespace shoestring {

// The tensors to follow, which must be in the full copy. Nothing stands for all. In a list, names
// are positions. Extra state is never followed.
using Followed = std::optional<std::vector<std::string>>;

// Holds a replica of its own, and remembers what has changed since it was last read. One thread
// may use it at a time.
class Subscriber {
 public:
  explicit Subscriber(const UnpackOptions& options = {});
  Subscriber(Subscriber&&) noexcept;
  Subscriber& operator=(Subscriber&&) noexcept;
  ~Subscriber();

  // Of the whole model that it follows. With none, the next route must start with a full copy.
  std::optional<uint64_t> fingerprint() const;

  // Takes untrusted bytes. `followed` counts only with a full copy.
  //
  // Throws CorruptPacket, WrongBase and Unsupported. If it has begun to write by then, it has no
  // fingerprint afterwards.
  void follow(Packets route, const Followed& followed = {});

  // The replica itself, to read, with positions as the names in a list.
  Tensors view() const;

  // The tensors that have changed since `mark_read`, in the model's order.
  std::vector<std::string> changed() const;

  // A sparse copy of one tensor, with each element that has changed since then, even if it has
  // changed back. Throws Error for an unknown name.
  Tensor changes(const std::string& name) const;

  void mark_read();
  void mark_all_changed();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Patches the caller's tensors, and holds no copy of them. The slow part, `prepare`, only reads
// them. They may lie elsewhere in each call, and those that it does not follow are left alone. One
// thread may use it at a time.
class InPlaceSubscriber {
 public:
  explicit InPlaceSubscriber(const UnpackOptions& options = {});
  InPlaceSubscriber(InPlaceSubscriber&&) noexcept;
  InPlaceSubscriber& operator=(InPlaceSubscriber&&) noexcept;
  ~InPlaceSubscriber();

  // As Subscriber's, as of the last `apply`.
  std::optional<uint64_t> fingerprint() const;

  // Takes `model` for a whole replica, so that a route may start from it.
  void adopt(const Tensors& model);

  // Decodes and checks a route for `apply`, in place of any earlier one. Its bytes are untrusted,
  // and must outlive that call.
  //
  // Throws CorruptPacket, WrongBase, Unsupported and Error. If that is because someone else has
  // changed the model, it has no fingerprint afterwards.
  void prepare(const Tensors& model, Packets route, const Followed& followed = {});

  // The tensors that `apply` will change, in the Publisher's order.
  std::vector<std::string> changed() const;

  // Writes what has been prepared, if anything. Throws WrongBase and Unsupported before it writes,
  // as when the model has changed since. Throws Error afterwards if tensors overlap and were to get
  // different values, and then has no fingerprint.
  void apply(const Tensors& model);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoestring
