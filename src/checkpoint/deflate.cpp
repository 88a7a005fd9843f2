// RFC 1951 has the stream, and docs/format.md the choices.
#include "shoestring/deflate.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/bytes.h"
#include "base/interrupt.h"
#include "kernels/raw_bits.h"

namespace shoestring {
namespace {

constexpr int kLongestCode = 15;
constexpr uint32_t kEndOfBlock = 256;
enum BlockType : uint8_t { kStored, kFixed, kDynamic };

[[noreturn]] void throw_bad_stream() { throw_malformed("a DEFLATE stream does not add up"); }

int extra_length_bits(uint32_t symbol) {
  return symbol < 265 || symbol == 285 ? 0 : static_cast<int>(symbol - 261) / 4;
}

int extra_distance_bits(uint32_t symbol) {
  return symbol < 4 ? 0 : static_cast<int>(symbol / 2) - 1;
}

uint32_t length_of(uint32_t symbol, uint32_t extra) {
  if (symbol < 265) return symbol - 254;
  return symbol == 285 ? 258
                       : 3 + ((4 + ((symbol - 261) % 4)) << extra_length_bits(symbol)) + extra;
}

// A canonical prefix code, whose bits come in the stream's order.
class Code {
 public:
  explicit Code(ByteSpan lengths)
      : lengths_(lengths.begin(), lengths.end()), bits_(lengths.size()) {
    longest_ = std::max<int>(std::ranges::max(lengths), 1);
    uint32_t next = 0;
    for (int length = 1; length <= kLongestCode; ++length, next *= 2) {
      for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
        if (lengths[symbol] != length) continue;
        if (next >> length != 0) throw_bad_stream();
        for (int bit = 0; bit < length; ++bit)
          bits_[symbol] |= ((next >> bit) & 1) << (length - 1 - bit);
        ++next;
      }
    }
  }

  uint32_t read(BitReader& in) {
    if (symbols_.empty()) tabulate();
    const uint16_t symbol = symbols_[in.peek() & (symbols_.size() - 1)];
    if (symbol == UINT16_MAX) throw_bad_stream();
    in.skip(lengths_[symbol]);
    return symbol;
  }

  void write(BitWriter& out, uint32_t symbol) const {
    if (symbol >= lengths_.size() || lengths_[symbol] == 0) throw_bad_stream();
    out.put(bits_[symbol], lengths_[symbol]);
  }

 private:
  void tabulate() {
    symbols_.assign(size_t{1} << longest_, UINT16_MAX);
    for (size_t symbol = 0; symbol < lengths_.size(); ++symbol) {
      if (lengths_[symbol] == 0) continue;
      for (size_t i = bits_[symbol]; i < symbols_.size(); i += size_t{1} << lengths_[symbol])
        symbols_[i] = static_cast<uint16_t>(symbol);
    }
  }

  Bytes lengths_;
  std::vector<uint32_t> bits_;
  int longest_;
  std::vector<uint16_t> symbols_;  // by the next bits
};

struct Codes {
  Code literals;  // and lengths
  Code distances;
};

Codes fixed_codes() {
  Bytes lengths(288, 8);
  std::fill(&lengths[144], &lengths[256], 9);
  std::fill(&lengths[256], &lengths[280], 7);
  return {Code(lengths), Code(Bytes(32, 5))};
}

Codes read_dynamic_codes(BitReader& in) {
  constexpr std::array<uint8_t, 19> kOrder = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                              11, 4,  12, 3, 13, 2, 14, 1, 15};
  const size_t literals = 257 + in.get(5);
  const size_t all = literals + 1 + in.get(5);
  std::array<uint8_t, 19> own_lengths{};
  for (const uint8_t symbol : std::span(kOrder).first(4 + in.get(4)))
    own_lengths[symbol] = static_cast<uint8_t>(in.get(3));
  Code own(own_lengths);

  Bytes lengths;
  while (lengths.size() < all) {
    const uint32_t symbol = own.read(in);
    if (symbol < 16) {
      lengths.push_back(static_cast<uint8_t>(symbol));
    } else if (symbol > 16) {
      lengths.insert(lengths.end(), symbol == 17 ? 3 + in.get(3) : 11 + in.get(7), 0);
    } else if (!lengths.empty()) {
      lengths.insert(lengths.end(), 3 + in.get(2), uint8_t{lengths.back()});
    } else {
      throw_bad_stream();
    }
  }
  if (lengths.size() != all) throw_bad_stream();
  return {Code(ByteSpan(lengths).first(literals)), Code(ByteSpan(lengths).subspan(literals))};
}

// What a block starts with, up to its first symbol or stored byte.
struct BlockHead {
  bool is_last = false;
  size_t stored = 0;
  std::optional<Codes> codes{};
};

// `offset` is the number of bits of the stream that come before `in`'s first.
BlockHead read_block_head(BitReader& in, size_t offset) {
  BlockHead head{in.get(1) != 0};
  const uint32_t type = in.get(2);
  if (type == kStored) {
    in.skip(static_cast<int>((0 - (offset + in.position())) % 8));
    head.stored = in.get(16);
    if (in.get(16) != (head.stored ^ 0xFFFF)) throw_bad_stream();
  } else if (type == kFixed || type == kDynamic) {
    head.codes = type == kFixed ? fixed_codes() : read_dynamic_codes(in);
  } else {
    throw_bad_stream();
  }
  return head;
}

void copy_bits(BitReader in, size_t count, BitWriter& out) {
  for (; count > 0; count -= std::min<size_t>(count, 32)) {
    const auto now = static_cast<int>(std::min<size_t>(count, 32));
    out.put(in.get(now), now);
  }
}

Bytes take_bits(const BitReader& in, size_t count) {
  BitWriter out(count);
  copy_bits(in, count, out);
  return out.finish();
}

// Each field has a stream of its own, for zstd to find their different statistics.
enum Field : uint8_t { kHeads, kRuns, kLengths, kDistances, kExtraBits, kFieldCount };

}  // namespace

Bytes strip_literals(ByteSpan stream) {
  std::array<ByteWriter, kFieldCount> fields;
  BitReader in(stream);
  const auto check_within = [&] {
    if (in.position() > 8 * stream.size()) throw_bad_stream();
  };
  for (bool is_last = false; !is_last; check_within()) {
    poll_interrupt();
    const BitReader start = in;
    BlockHead head = read_block_head(in, 0);
    is_last = head.is_last;
    fields[kHeads].sized(take_bits(start, in.position() - start.position()));
    in.skip(static_cast<int>(8 * head.stored));
    for (uint64_t run = 0; head.codes; check_within()) {
      const uint32_t symbol = head.codes->literals.read(in);
      if (symbol < kEndOfBlock) {
        ++run;
        continue;
      }
      if (symbol > 285) throw_bad_stream();
      fields[kRuns].varint(std::exchange(run, 0));
      fields[kLengths].byte(static_cast<uint8_t>(symbol - kEndOfBlock));
      if (symbol == kEndOfBlock) break;
      if (const int bits = extra_length_bits(symbol); bits != 0)
        fields[kLengths].byte(static_cast<uint8_t>(in.get(bits)));
      const uint32_t distance = head.codes->distances.read(in);
      fields[kDistances].byte(static_cast<uint8_t>(distance));
      fields[kExtraBits].fixed(static_cast<uint16_t>(in.get(extra_distance_bits(distance))));
    }
  }
  if (divide_up(in.position(), 8) != stream.size()) throw_bad_stream();

  ByteWriter out;
  out.byte(static_cast<uint8_t>(in.get(static_cast<int>((0 - in.position()) % 8))));
  for (const ByteWriter& field : fields) out.sized(field.bytes());
  return out.take();
}

Bytes restore_literals(ByteSpan choices, ByteSpan inflated) {
  ByteReader in(choices);
  const uint8_t padding = in.byte();
  std::array<ByteReader, kFieldCount> fields = {ByteReader(in.sized()), ByteReader(in.sized()),
                                                ByteReader(in.sized()), ByteReader(in.sized()),
                                                ByteReader(in.sized())};
  in.expect_end();
  // No byte of either takes more than two in the stream, so `out` cannot overflow.
  const size_t most = (2 * (choices.size() + inflated.size())) + 1;
  BitWriter out(8 * most);
  const auto put = [&](uint32_t value, int bits) {
    if (value >> bits != 0) throw_bad_stream();
    out.put(value, bits);
  };
  ByteReader content(inflated);
  for (bool is_last = false; !is_last;) {
    poll_interrupt();
    const ByteSpan head_bits = fields[kHeads].sized();
    BitReader head_in(head_bits);
    const BlockHead head = read_block_head(head_in, out.position());
    head_in.finish();
    is_last = head.is_last;
    copy_bits(BitReader(head_bits), head_in.position(), out);
    for (const uint8_t byte : content.raw(head.stored)) out.put(byte, 8);
    while (head.codes) {
      for (const uint8_t byte : content.raw(fields[kRuns].varint()))
        head.codes->literals.write(out, byte);
      const uint32_t symbol = kEndOfBlock + fields[kLengths].byte();
      if (symbol > 285) throw_bad_stream();
      head.codes->literals.write(out, symbol);
      if (symbol == kEndOfBlock) break;
      const uint32_t extra = extra_length_bits(symbol) == 0 ? 0 : fields[kLengths].byte();
      put(extra, extra_length_bits(symbol));
      content.raw(length_of(symbol, extra));
      const uint32_t distance = fields[kDistances].byte();
      head.codes->distances.write(out, distance);
      put(fields[kExtraBits].fixed<uint16_t>(), extra_distance_bits(distance));
    }
  }
  put(padding, static_cast<int>((0 - out.position()) % 8));
  for (const ByteReader& field : fields) field.expect_end();
  content.expect_end();
  return out.finish();
}

}  // namespace shoestring
