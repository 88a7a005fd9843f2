// The way from a packet's bytes to its values, shared by all that read one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "codecs/decode.h"
#include "decode/bind.h"
#include "packet/read.h"

namespace shoestring {

// A tile that is ready to be decoded. Its methods throw CorruptPacket and Unsupported.
struct CodedTile {
  size_t entry;
  size_t index;  // among that entry's tiles
  Tile tile;
  ByteSpan bytes;
  const Reference* reference;
  std::shared_ptr<const TileDecoder> decoder;  // holds the entry's context, such as its factors

  DecodedTile decode() const { return {*decoder, bytes, *reference, tile}; }
  void decode(Sink& sink) const { decode_tile(*decoder, bytes, *reference, tile, sink); }
  // As the free function.
  void decode_into(void* tensor, size_t first = 0) const {
    shoestring::decode_into(*decoder, bytes, *reference, tile, tensor, first);
  }
};

uint64_t values_in(std::span<const CodedTile> tiles);

// Whether a sparse entry has no tiles, or those of the dense tensor that it stands for.
enum class SparseTiles : uint8_t { kNone, kDense };

// For a reader that has no base, but knows the name, dtype and shape of each entry. Its tiles then
// decode to their differences.
using LayoutsOnly = std::function<const Tensor&(const Packet& packet, size_t entry)>;

// What the reader brings.
struct DecodeContext {
  // Plain tensors are hashed only if the packet needs a base.
  std::variant<const IndexedBase*, BaseRef, LayoutsOnly> base{};
  int threads = 1;
  Names names = Names::kReceivers;
};

// A packet that has been read, checked and bound to its base. So far it takes memory by its own
// length alone. Before a reader opens any tiles, it checks the sizes that the entries claim,
// against tensors of its own or with `check_limits`.
//
// The bytes and the base must outlive it, and it must outlive its tiles.
class Decoder {
 public:
  // Both throw CorruptPacket, WrongBase and Unsupported.
  Decoder(ByteSpan bytes, const DecodeContext& context);
  Decoder(Packet packet, const DecodeContext& context);

  const Packet& packet() const { return packet_; }
  const Header& header() const { return packet_.header; }
  const std::vector<ReadEntry>& entries() const { return packet_.entries; }
  const IndexedBase* base() const { return base_; }  // may be nullptr if the packet needs none
  int threads() const { return threads_; }

  // The tiles of all entries, or of these, in order. It decodes their contexts.
  std::vector<CodedTile> open_tiles(SparseTiles sparse) const;
  std::vector<CodedTile> open_tiles(std::span<const size_t> entries) const;

  // Calls `visit` with each tile's index, on threads. A CorruptPacket then names the tensor.
  void for_each_tile(std::span<const CodedTile> tiles,
                     const std::function<void(size_t)>& visit) const;

  // One entry's values as a dense tensor.
  Tensor decode_entry(size_t entry) const;

  // A sparse entry's positions. It checks that the entry's context is the elements there.
  std::shared_ptr<const Positions> decode_sparse_positions(size_t entry) const;

  // A bound on the memory that it takes to decode any one of these tiles, and for a reader's
  // records of each entry and extra.
  uint64_t working_bytes(std::span<const CodedTile> tiles) const;

 private:
  void use_base(const DecodeContext& context, bool is_needed);
  void bind(const DecodeContext& context);

  int threads_;
  std::shared_ptr<const IndexedBase> own_base_;
  const IndexedBase* base_ = nullptr;
  Packet packet_;
};

}  // namespace shoestring
