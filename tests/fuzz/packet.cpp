// An input is a packet, after a packet of its base if it has one. Its checksum and its base's
// fingerprint are put right, and then every reader gets it.
#include "packet/packet.h"

#include <algorithm>

#include "base/tensor.h"
#include "fuzz.h"

namespace shoestring {
namespace {

constexpr UnpackOptions kSmall{.max_decoded_bytes = 1 << 17};
constexpr size_t kFlagsAt = 5;
constexpr size_t kBaseIdAt = 6;

Bytes resealed(ByteSpan input, const Tensors* base) {
  Bytes packet(input.begin(), input.end());
  if (base != nullptr && packet.size() >= kBaseIdAt + sizeof(BaseId)) {
    const BaseId id = Base(*base, 1).id();
    packet[kFlagsAt] |= Header::kHasBase;
    store(id.fingerprint, &packet[kBaseIdAt]);
    store(id.layout, &packet[kBaseIdAt + sizeof(id.fingerprint)]);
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
  for (size_t i = 0; i < dense.items.size(); ++i) dense.items[i] = reader.read(i);

  Tensors whole;
  require(is_accepted([&] { whole = unpack(packet, base); }), "unpack takes what a reader takes");
  for (size_t i = 0; i < dense.items.size(); ++i) {
    require(whole.items[i].positions || have_equal_bits(whole.items[i], dense.items[i]),
            "unpack and a reader agree");
  }

  const Tensors live = checked(base != nullptr ? copy_of(*base) : allocate_tensors(dense));
  if (!is_accepted([&] { shoestring::apply(packet, live); })) return;
  const NameIndex places = index_names(live);
  for (const Tensor& tensor : dense.items) {
    require(have_equal_bits(live.items[places.at(tensor.name)], tensor), "apply and unpack agree");
  }
}

void read_every_way(ByteSpan packet, const Tensors* base) {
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
