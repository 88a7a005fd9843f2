#include "packet/selection.h"

#include <array>

#include "base/dtype.h"

namespace shoestring {
namespace {

constexpr int kVariantShift = 3;
constexpr uint8_t kUpstreamGaps = 64;

}  // namespace

std::string Head::describe(std::string_view codec) const {
  constexpr std::array kSelections = {"", "topk+", "indices+", "nonzero+", "like+"};
  constexpr std::array kVariants = {"", "(upstream)", "(scaled)"};
  return kSelections[static_cast<size_t>(selection)] + std::string(codec) +
         kVariants[static_cast<size_t>(variant)];
}

Bytes write_head(const Head& head) {
  ByteWriter out;
  out.byte(static_cast<uint8_t>(static_cast<int>(head.selection) |
                                (static_cast<int>(head.variant) << kVariantShift)));
  if (head.selection == Selection::kLike) out.varint(head.owner);
  if (head.has_indices()) {
    out.varint(head.count);
    out.byte(
        static_cast<uint8_t>(head.code.shift | (head.code.counts_skipped ? 0 : kUpstreamGaps)));
    out.sized(head.indices);
  }
  return out.take();
}

Head read_head(ByteReader& in) {
  const uint8_t form = in.byte();
  Head head{static_cast<Selection>(form % (1 << kVariantShift)),
            static_cast<Variant>(form >> kVariantShift)};
  if (head.selection > Selection::kLike) throw_newer("a further selection");
  if (head.variant > Variant::kScaled) throw_newer("a further variant of a codec");
  if (head.selection == Selection::kLike) head.owner = in.varint();
  if (head.has_indices()) {
    head.count = in.count();
    const uint8_t code = in.byte();
    head.code = {code & ~kUpstreamGaps, (code & kUpstreamGaps) == 0};
    if (head.code.shift > GolombCode::kMaxShift)
      throw_malformed("the indices' code is out of range");
    head.indices = in.sized();
  }
  return head;
}

Positions value_positions(DType dtype, Positions elements) {
  if (value_type(dtype) == dtype) return elements;
  Positions positions;
  for (const uint64_t element : elements)
    positions.insert(positions.end(), {2 * element, (2 * element) + 1});
  return positions;
}

}  // namespace shoestring
