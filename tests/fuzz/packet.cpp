// An input is a packet, after a packet of its base if it has one. Its checksum and its base's
// fingerprint are put right, and then every reader gets it.
#include "packet/packet.h"

#include <algorithm>

#include "base/overlap.h"
#include "base/tensor.h"
#include "fuzz.h"
#include "packet/read.h"

namespace shoestring {
namespace {

constexpr UnpackOptions kSmall{.max_decoded_bytes = 1 << 17};
constexpr size_t kFlagsAt = 5;
constexpr size_t kEnding = sizeof(uint64_t) + kChecksumSize;  // of a checkpoint

Bytes resealed(ByteSpan input, const Tensors* base) {
  Bytes packet(input.begin(), input.end());
  size_t flags_at = kFlagsAt;
  if (packet.size() >= kFlagsAt + 1 + kEnding && packet[kFlagsAt] == kCheckpointMark) {
    flags_at += 1 + (load<uint64_t>(&packet[packet.size() - kEnding]) % packet.size());
  }
  if (base != nullptr && packet.size() >= flags_at + 1 + sizeof(BaseId)) {
    const BaseId id = IndexedBase(*base, 1).id();
    packet[flags_at] |= Header::kHasBase;
    store(id.fingerprint, &packet[flags_at + 1]);
    store(id.layout, &packet[flags_at + 1 + sizeof(id.fingerprint)]);
  }
  if (packet.size() >= kChecksumSize) seal(packet);
  return packet;
}

bool have_equal_bits(const Tensor& one, const Tensor& other) {
  return std::ranges::equal(ByteSpan(writable(one), one.nbytes()),
                            ByteSpan(writable(other), other.nbytes()));
}

void aggregate(ByteSpan packet, const Tensors* base) {
  Aggregator total(base, static_cast<Divisor>(packet.size() % 3), kSmall);
  total.add(packet, 3);
  total.finish();
  total.extras();
}

void compare_readers(ByteSpan packet, const Tensors* base) {
  const CheckpointReader reader(packet, base, kSmall);
  Tensors dense = reader.layouts();
  for (size_t i = 0; i < dense.items.size(); ++i) {
    const Tensor& tensor = dense.items[i] = reader.read(i);
    Tensor pieces = allocate_tensors({{tensor}}).items[0];
    reader.read_in_pieces(std::array{i}, [&](size_t /*i*/, uint64_t offset, ByteSpan bytes) {
      require(offset + bytes.size() <= tensor.nbytes(), "a piece lies in its tensor");
      std::ranges::copy(bytes, writable(pieces) + offset);
    });
    require(have_equal_bits(pieces, tensor), "pieces make up their tensor");
  }

  Tensors whole;
  require(is_accepted([&] { whole = unpack(packet, base); }), "unpack takes what a reader takes");
  for (size_t i = 0; i < dense.items.size(); ++i) {
    require(whole.items[i].positions || have_equal_bits(whole.items[i], dense.items[i]),
            "unpack and a reader agree");
  }

  const Tensors live = checked(base != nullptr ? copy_of(*base) : allocate_tensors(dense));
  if (!is_accepted([&] { shoestring::apply(packet, live); })) return;
  const bool renames = std::ranges::any_of(read_packet(packet).entries, &Entry::has_own_name);
  const NameIndex places = index_names(live);
  for (const Tensor& tensor : dense.items) {
    const auto place = places.find(tensor.name);
    if (place == places.end() || is_extra_state(tensor.name) || renames) continue;
    require(have_equal_bits(live.items[place->second], tensor), "apply and unpack agree");
  }
}

void read_other_parts(ByteSpan packet, const Tensors* base) {
  const Checkpoint checkpoint(packet);
  const std::vector<uint64_t> sizes = checkpoint.blob_sizes();
  for (size_t i = 0; i < sizes.size(); ++i) {
    uint64_t size = 0;
    const auto read = [&] {
      checkpoint.read_blob(i, {}, [&](ByteSpan piece) { size += piece.size(); });
    };
    if (sizes[i] <= kSmall.max_decoded_bytes && is_accepted(read))
      require(size == sizes[i], "a blob has its size");
  }
  const CheckpointReader reader(checkpoint, CheckpointPart::kCompanions, base, kSmall);
  for (size_t i = reader.layouts().items.size(); i-- > 0;) reader.read(i);
}

void read_every_way(ByteSpan packet, const Tensors* base) {
  is_accepted([&] { read_other_parts(packet, base); });
  inspect(packet, base);
  is_accepted([&] { aggregate(packet, base); });
  // A sparse tensor may be too large for a reader that makes it dense.
  if (!is_accepted([&] { compare_readers(packet, base); })) unpack(packet, base, kSmall);
}

}  // namespace

void fuzz(ByteSpan input) {
  const size_t second = as_text(input).find(kPacketEnvelope.magic, 1);
  if (second == std::string_view::npos) {
    read_every_way(resealed(input, nullptr), nullptr);
    return;
  }
  const Tensors base = unpack(resealed(input.first(second), nullptr), nullptr, kSmall);
  read_every_way(resealed(input.subspan(second), &base), &base);
}

}  // namespace shoestring
