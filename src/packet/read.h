// The one door through which a packet's bytes come in. Codecs check the inside of each tile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "codecs/tiling.h"
#include "codecs/update.h"
#include "packet/blobs.h"
#include "packet/packet.h"
#include "packet/selection.h"

namespace shoestring {

struct ReadEntry : Entry {
  // The parts of its payload. Its codec's Framing says which it has.
  Head head{};
  ByteSpan context{};
  ByteSpan tiles{};
  size_t source = 0;  // the entry in which that payload lies: this one, unless it is tied

  uint64_t nbytes = 0;  // with its header
  Reference reference{};
  std::optional<size_t> repeats{};  // an earlier entry that has the same slot

  // Whether its size is one that the reader chose, by having the base.
  bool is_bounded_by_base() const { return slot && !repeats; }
};

// Views the packet's bytes and the base, which must outlive it.
struct Packet {
  Header header;
  std::vector<ReadEntry> entries;
};

// A packet, and what a checkpoint's holds beside its model.
struct Contents {
  Packet model;
  Packet companions{};
  std::vector<Blob> blobs{};
};

// Entries with a twin in the base have no name, dtype or shape until the packet is bound.
// Both throw CorruptPacket and Unsupported. Given the base that all entries are to have a twin in,
// they throw WrongBase as soon as the packet turns out to have far too many.
Contents read_contents(ByteSpan bytes, const IndexedBase* base = nullptr);
inline Packet read_packet(ByteSpan bytes, const IndexedBase* base = nullptr) {
  return read_contents(bytes, base).model;
}

// Whether the bytes start as those of a packet that has a base and is no checkpoint's.
bool starts_with_base(ByteSpan bytes);

// The checks that need names, dtypes and shapes, for a packet that has just been given them.
void check_entries(Packet& packet);

// Gives a packet with a base the names, dtypes and shapes of its entries, and nothing else.
void describe_entries(Packet& packet, const std::function<const Tensor&(size_t entry)>& tensor_of);

// The bytes of each of the entry's tiles. Throws CorruptPacket.
std::vector<ByteSpan> split_tiles(const ReadEntry& entry, const Tiling& tiling);

// Calls `read`, and names the tensor in any CorruptPacket.
void naming(const Entry& entry, const std::function<void()>& read);

// Whether it may decode to other values than it was given.
bool is_lossy(const ReadEntry& entry);

// Whether it decodes to its twin.
bool is_unchanged(const ReadEntry& entry);

// Whether two entries decode alike from equal bases.
bool are_alike(const Packet& packet, size_t one, size_t other);

}  // namespace shoestring
