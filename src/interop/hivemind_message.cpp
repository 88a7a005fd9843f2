#include "interop/hivemind_message.h"

#include <optional>
#include <string>

#include "base/bytes.h"
#include "base/tensor.h"
#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// A tag is the field's number times 8, plus how it is written.
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };
enum Tag : uint8_t {
  kBuffer = (1 * 8) + kSized,
  kOneAxis = (2 * 8) + kVarint,
  kAxes = (2 * 8) + kSized,
  kRequiresGrad = (3 * 8) + kVarint,
  kDType = (4 * 8) + kSized,
  kCompression = (5 * 8) + kVarint,
};

void skip(ByteReader& in, uint64_t wire_type) {
  if (wire_type == kVarint) {
    in.varint();
  } else if (wire_type == kSized) {
    in.sized();
  } else if (wire_type == kFixed64 || wire_type == kFixed32) {
    in.raw(wire_type == kFixed64 ? 8 : 4);
  } else {
    throw_malformed("a message has a field of an unknown kind");
  }
}

}  // namespace

Bytes write_hivemind_message(const HivemindMessage& message) {
  ByteWriter axes;
  for (const uint64_t length : message.shape) {
    if (length > UINT32_MAX)
      throw Unsupported("hivemind's messages cannot hold an axis of 2^32 or more");
    axes.varint(length);
  }
  ByteWriter out;
  out.reserve(message.buffer.size() + axes.bytes().size() + 64);
  // Fields that are empty or zero are left out.
  const auto sized = [&](Tag tag, ByteSpan bytes) {
    if (bytes.empty()) return;
    out.byte(tag);
    out.sized(bytes);
  };
  const auto number = [&](Tag tag, uint64_t value) {
    if (value == 0) return;
    out.byte(tag);
    out.varint(value);
  };
  sized(kBuffer, message.buffer);
  sized(kAxes, axes.bytes());
  number(kRequiresGrad, message.requires_grad ? 1 : 0);
  out.byte(kDType);
  out.text(dtype_name(message.dtype));
  number(kCompression, message.compression);
  return out.take();
}

HivemindMessage read_hivemind_message(ByteSpan bytes) {
  HivemindMessage message;
  std::string dtype;
  for (ByteReader in(bytes); in.remaining() != 0;) {
    switch (const uint64_t tag = in.varint()) {
      case kBuffer:
        message.buffer = in.sized();
        break;
      case kOneAxis:
        message.shape.push_back(in.varint());
        break;
      case kAxes:
        for (ByteReader axes(in.sized()); axes.remaining() != 0;)
          message.shape.push_back(axes.varint());
        break;
      case kRequiresGrad:
        message.requires_grad = in.varint() != 0;
        break;
      case kDType:
        dtype = in.text();
        break;
      case kCompression:
        message.compression = in.varint();
        break;
      default:
        skip(in, tag % 8);
    }
  }
  if (dtype.empty()) throw_malformed("a message has no dtype");
  const std::optional<DType> known = find_dtype(dtype);
  if (!known) throw Unsupported("a message has the unknown dtype " + quote(dtype));
  message.dtype = *known;
  if (!is_possible(message.dtype, message.shape))
    throw_malformed("a message's shape is impossible");
  return message;
}

}  // namespace shoestring
