// The frame around packets and saved states: magic, version, body, checksum.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/bytes.h"

namespace shoestring {

struct Envelope {
  std::string_view magic;  // four bytes
  uint8_t version;
  std::string_view contents;  // for messages

  void begin(ByteWriter& out) const;

  // Checks all but the body, and returns a reader of that. Throws CorruptPacket and Unsupported.
  ByteReader open(ByteSpan sealed) const;
};

inline constexpr size_t kChecksumSize = sizeof(uint64_t);

// Fills the last kChecksumSize bytes with the checksum of the rest.
void seal(std::span<uint8_t> bytes);

// What was written, and its checksum.
Bytes sealed(ByteWriter out);

uint64_t checksum_of(ByteSpan sealed);

}  // namespace shoestring
