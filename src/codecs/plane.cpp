#include "codecs/plane.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/memory.h"
#include "kernels/rans.h"
#include "kernels/raw_bits.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

// A plane starts with its width in bits, or with this in place of one.
constexpr int kEntropyCoded = 9;
constexpr int kFormBits = 4;

}  // namespace

void write_plane(RangeEncoder& out, const uint8_t* plane, size_t count) {
  uint8_t least = UINT8_MAX;
  uint8_t most = 0;
  for (size_t i = 0; i < count; ++i) {
    least = std::min(least, plane[i]);
    most = std::max(most, plane[i]);
  }
  const auto span = static_cast<unsigned>(most - least);
  const int width = static_cast<int>(std::bit_width(span));
  const size_t packed_bits = count * static_cast<size_t>(width);

  const size_t table_bits = (32 * kRansStates) + (6 * size_t{span});
  if (packed_bits > table_bits) {
    const auto contexts = allocate_zeros<uint8_t>(count);
    const std::vector<Counts> counts = count_symbols(plane, contexts.get(), count, 1);
    // A gain of under 1% is not worth the time.
    if (entropy_bits(counts[0]) * 1.01 < static_cast<double>(packed_bits - table_bits)) {
      out.raw(kEntropyCoded, kFormBits);
      write_symbols(out, counts, plane, contexts.get(), count);
      return;
    }
  }

  out.raw(static_cast<uint64_t>(width), kFormBits);
  if (width == 8) {
    out.attach(Bytes(plane, plane + count));
    return;
  }
  out.raw(least, 8);
  if (width == 0) return;
  BitWriter bits(packed_bits);
  for (size_t i = 0; i < count; ++i) bits.put(plane[i] - least, width);
  out.attach(bits.finish());
}

void read_plane(RangeDecoder& in, size_t count, uint8_t* plane) {
  const auto width = static_cast<int>(in.raw(kFormBits));
  if (width > kEntropyCoded) throw_malformed("a byte plane has an unknown form");
  if (width == kEntropyCoded) {
    read_symbols(in, 256, 1, allocate_zeros<uint8_t>(count).get(), count, plane);
  } else if (width == 8) {
    std::memcpy(plane, in.attached(count).data(), count);
  } else if (width == 0) {
    std::fill_n(plane, count, static_cast<uint8_t>(in.raw(8)));
  } else {
    const uint64_t least = in.raw(8);
    BitReader bits(in.attached(divide_up(count * static_cast<size_t>(width), 8)));
    for (size_t i = 0; i < count; ++i) plane[i] = static_cast<uint8_t>(least + bits.get(width));
  }
}

}  // namespace shoestring
