#include "base/bytes.h"

#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {

void throw_malformed(std::string_view what) {
  throw CorruptPacket("the data is malformed: " + std::string(what));
}

void throw_newer(const std::string& what) {
  throw Unsupported("the data uses " + what + ", which needs a newer shoestring");
}

// Inlined, it draws a false warning from gcc 14.
void ByteWriter::reserve(size_t size) { bytes_.reserve(size); }

void ByteWriter::varint(uint64_t value) {
  for (; value >= 0x80; value >>= 7) byte(static_cast<uint8_t>(value | 0x80));
  byte(static_cast<uint8_t>(value));
}

void ByteWriter::sized(ByteSpan data) {
  varint(data.size());
  raw(data);
}

void ByteWriter::text(std::string_view text) {
  if (!is_utf8(text)) throw Error("the text " + quote(text) + " is not UTF-8");
  varint(text.size());
  bytes_.insert(bytes_.end(), text.begin(), text.end());
}

ByteSpan ByteReader::raw(uint64_t size) {
  if (size > rest_.size()) throw_malformed("a field runs past the end");
  const ByteSpan field = rest_.first(size);
  rest_ = rest_.subspan(size);
  return field;
}

uint64_t ByteReader::varint() {
  uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    const uint64_t next = byte();
    if (shift == 63 && next > 1) throw_malformed("a number has more than 64 bits");
    value |= (next & 0x7F) << shift;
    if (next < 0x80) return value;
  }
}

std::string ByteReader::text() {
  const ByteSpan data = sized();
  std::string text(data.begin(), data.end());
  if (!is_utf8(text)) throw_malformed("a text is not UTF-8");
  return text;
}

size_t ByteReader::count() {
  const uint64_t count = varint();
  if (count > rest_.size()) throw_malformed("a count is larger than the bytes that follow");
  return count;
}

void ByteReader::expect_end() const {
  if (!rest_.empty()) throw_malformed("bytes are left over");
}

}  // namespace shoestring
