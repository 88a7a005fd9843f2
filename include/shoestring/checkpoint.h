// Packing and unpacking a checkpoint that is larger than memory, piece by piece.
//
// A checkpoint's packet holds three things:
// - the *model*, which every reader of packets takes, as it would a packet from `pack`;
// - *companions*, which are further tensors with a base of their own, such as an optimizer's state;
// - *blobs*, which are the bytes of its files that are not tensors.
//
// The tensors, the bases and the packet are meant to be mapped files. Callbacks may run on any of
// the call's threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoestring/extras.h"
#include "shoestring/options.h"
#include "shoestring/packet.h"
#include "shoestring/tensor.h"

namespace shoestring {

// Takes a packet piece by piece, one call at a time, with the number of tensors that are done.
using PacketWriter = std::function<void(ByteSpan piece, size_t done)>;

struct CheckpointTensors {
  Tensors tensors{};
  const Tensors* base = nullptr;
  std::optional<uint64_t> result_fingerprint{};  // to record, for a Publisher's replica
};

// Differs from `pack` in these ways:
// - A tensor whose axes have grown or shrunk is coded against the part that its twin has too.
// - What has no twin in a base that is given travels whole and exactly. So does a companion
//   whose twin is nothing like it.
// - An optimizer's state is told by its names, and under a budget is coded so that training can
//   resume from it.
//
// If a call throws, what has been written is no packet.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(PacketWriter write, const PackOptions& options = {});
  CheckpointWriter(CheckpointWriter&&) noexcept;
  CheckpointWriter& operator=(CheckpointWriter&&) noexcept;
  ~CheckpointWriter();

  // Adds the pieces, joined, as the next blob. The reader must give the same `reference`: bytes
  // that are likely to be much like these.
  void add_blob(std::span<const ByteSpan> pieces, ByteSpan reference = {});

  // Call it once, last. `manifest` is any bytes that tell how all this was stored. One budget
  // covers the whole packet, and roles by name serve both sets of tensors. Throws as `pack` does.
  //
  // Returns the name of each tensor's twin in its base, if it has one: the model's, then the
  // companions'.
  using Twins = std::vector<std::optional<std::string>>;
  Twins finish(ByteSpan manifest, const CheckpointTensors& model,
               const CheckpointTensors& companions = {}, const Extras& extras = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// A CheckpointWriter's packet of a model alone.
void pack_checkpoint(const PacketWriter& write, ByteSpan manifest, const Tensors& tensors,
                     const Tensors* base = nullptr, const PackOptions& options = {},
                     const Extras& extras = {});

// Whether a CheckpointWriter takes a tensor of this name for an optimizer's state.
bool is_optimizer_state(std::string_view name);

enum class CheckpointPart : uint8_t { kModel, kCompanions };

// Any packet, checked once, for what can be read without a base. Views its bytes, which must
// outlive it. Throws CorruptPacket and Unsupported.
class Checkpoint {
 public:
  explicit Checkpoint(ByteSpan packet);
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  ByteSpan manifest() const;
  bool is_list() const;  // the model

  // As the function of that name.
  PacketInfo inspect(CheckpointPart part, const Tensors* base = nullptr, int threads = 1) const;

  // Each blob's size when it is decoded, which no limit has been held against.
  std::vector<uint64_t> blob_sizes() const;

  // Hands `take` a blob's bytes in order, one call at a time.
  void read_blob(size_t index, ByteSpan reference, const std::function<void(ByteSpan)>& take,
                 int threads = 1) const;

 private:
  friend class CheckpointReader;
  struct State;
  std::unique_ptr<State> state_;
};

// The tensors of one part. Those of a checkpoint keep their sender's names whatever form
// the base has. Views the packet and the base's values, which must outlive it. Throws as `unpack`
// does.
class CheckpointReader {
 public:
  explicit CheckpointReader(ByteSpan packet, const Tensors* base = nullptr,
                            const UnpackOptions& options = {});
  CheckpointReader(const Checkpoint& checkpoint, CheckpointPart part, const Tensors* base = nullptr,
                   const UnpackOptions& options = {});
  CheckpointReader(CheckpointReader&&) noexcept;
  CheckpointReader& operator=(CheckpointReader&&) noexcept;
  ~CheckpointReader();

  ByteSpan manifest() const;

  // Names, dtypes and shapes, with no values. In a list, names are positions.
  Tensors layouts() const;

  // Decodes one of those. A sparse one comes dense.
  Tensor read(size_t index) const;

  // Decodes several, and holds only a few tiles at a time. `take(i, offset, bytes)` gets row-major
  // bytes of the tensor `indices[i]`, in any order, and in calls that may run at once.
  using PieceTaker = std::function<void(size_t i, uint64_t offset, ByteSpan bytes)>;
  void read_in_pieces(std::span<const size_t> indices, const PieceTaker& take) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoestring
