#include "packet/envelope.h"

#include <algorithm>
#include <string>

#include "base/hash.h"
#include "shoestring/error.h"

namespace shoestring {

void Envelope::begin(ByteWriter& out) const {
  for (const char letter : magic) out.byte(static_cast<uint8_t>(letter));
  out.byte(version);
}

ByteReader Envelope::open(ByteSpan sealed) const {
  const std::string name(contents);
  if (sealed.empty()) throw CorruptPacket("this is not a shoestring " + name + ": it is empty");
  const size_t seen = std::min(sealed.size(), magic.size());
  if (!std::ranges::equal(sealed.first(seen), magic.substr(0, seen))) {
    throw CorruptPacket("this is not a shoestring " + name + ": it does not start with \"" +
                        std::string(magic) + "\"");
  }
  // The checksum goes first, so that damage to the version is not mistaken for a newer format.
  if (sealed.size() <= magic.size() + kChecksumSize ||
      hash(sealed.first(sealed.size() - kChecksumSize)) != checksum_of(sealed)) {
    throw CorruptPacket("the " + name + " is cut short or damaged: its " +
                        std::to_string(sealed.size()) + " bytes do not match their checksum");
  }
  ByteReader body(sealed.first(sealed.size() - kChecksumSize).subspan(magic.size()));
  const uint8_t found = body.byte();
  if (found != version) throw_newer(name + " format " + std::to_string(found));
  return body;
}

void seal(std::span<uint8_t> bytes) {
  store(hash(bytes.first(bytes.size() - kChecksumSize)), bytes.last(kChecksumSize).data());
}

Bytes sealed(ByteWriter out) {
  out.fixed(hash(out.bytes()));
  return out.take();
}

uint64_t checksum_of(ByteSpan sealed) { return load<uint64_t>(sealed.last(kChecksumSize).data()); }

}  // namespace shoestring
