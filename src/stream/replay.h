// Decoding a route tile by tile, so that each tile goes through all packets while it is in the
// cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "decode/decoder.h"
#include "shoestring/subscriber.h"
#include "stream/marks.h"

namespace shoestring {

// What a route's reader knows of the whole model that it holds, or holds a part of.
struct Version {
  Tensors layout{};  // names, dtypes and shapes, without extra state; a list's have names too
  std::optional<uint64_t> fingerprint{};
};

// The layout of these tensors, which come from `checked`.
Tensors layout_of(const Tensors& tensors);

// A tile's values in memory of their own, under their positions in the tensor.
class TileCopy {
 public:
  // Zeros if `source` is absent.
  TileCopy(DType dtype, const Tile& tile, const Values& source);

  const WritableValues& values() const { return values_; }
  ByteSpan bytes() const { return {memory_.get(), nbytes_}; }

 private:
  size_t nbytes_;
  Buffer<uint8_t> memory_;
  WritableValues values_;
};

// One tile of a tensor, and its bytes in each packet that may change it.
struct TileSteps {
  struct Step {
    CodedTile coded;
    bool has_base;
  };

  size_t index;  // among the tensor's tiles
  Tile tile;
  std::vector<Step> steps{};

  // Moves the values along the route, and marks those that change. Throws as CodedTile does.
  void advance(const WritableValues& values, Marks& marks) const;
  void advance(const WritableValues& values) const;
};

class Replay {
 public:
  // The bytes must outlive it. Throws CorruptPacket, WrongBase and Unsupported.
  Replay(Packets route, const Version& held, const UnpackOptions& options);

  bool has_full_copy() const { return has_full_copy_; }
  const Version& result() const { return result_; }

  // The places in the layout of these names, ascending. Throws WrongBase.
  std::vector<size_t> find(const Followed& followed) const;

  // Two tensors that start out equal and have equal keys end up equal.
  using Key = std::vector<size_t>;
  Key key_of(size_t tensor) const;

  // Calls `visit(i, steps)` for each tile of each `tensors[i]`, on threads. A CorruptPacket then
  // names the tensor.
  void for_each_tile(std::span<const size_t> tensors,
                     const std::function<void(size_t, const TileSteps&)>& visit) const;

 private:
  void add_full_copy(Packet packet, uint64_t max_decoded_bytes);
  void add_patch(Packet packet);

  int threads_;
  bool has_full_copy_ = false;
  Version result_;
  std::deque<Decoder> decoders_;
  std::vector<std::vector<std::optional<size_t>>> entries_;  // by packet and tensor
};

}  // namespace shoestring
