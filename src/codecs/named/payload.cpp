#include "codecs/named/payload.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/dtype.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

constexpr int kVariantShift = 3;
constexpr uint8_t kUpstreamGaps = 64;

// Hands a sink the values of one tile.
class TileWriter {
 public:
  TileWriter(const NamedValues& values, const Reference& reference, const Tile& tile, Sink& sink)
      : values_(values), reference_(reference), tile_(tile), sink_(sink) {}

  void put_all() {
    tile_.for_each_run([&](const Run& run) {
      void* out = sink_.room_for(run, out_);
      const void* base = reference_.base.read(run.position, run.count, base_);
      make(run.position, run.count, base, out);
      sink_.put(run, out);
    });
  }

  void put_changes() {
    sink_.keep_base();
    const size_t rows_at_once = tile_.stride == tile_.width ? tile_.rows() : 1;
    for (size_t row = 0; row < tile_.rows(); row += rows_at_once) {
      const size_t length = std::min(rows_at_once * tile_.width, tile_.count);
      for (auto [first, end] = within(tile_.position(row, 0), length); first < end;
           first += kBlock) {
        const size_t count = std::min(kBlock, end - first);
        const size_t* positions = values_.positions->data() + first;
        const void* base = reference_.base.gather(positions, count, base_);
        make(first, count, base, out_.data());
        sink_.change({count, positions, out_.data(), base, /*are_listed=*/true});
      }
    }
  }

  // In a tensor with no negative value, those that were left out rise from a negative base to zero.
  template <class Real>
  void raise_the_rest() {
    std::array<size_t, kBlock> positions;
    tile_.for_each_run([&](const Run& run) {
      const void* base = reference_.base.read(run.position, run.count, base_);
      const Real* reals = as_real<Real>(reference_.dtype, base, run.count, read_);
      if (!scan(reals, reals, run.count).negative) return;
      size_t count = 0;
      for (size_t i = 0; i < run.count; ++i) {
        const bool rises =
            reals[i] < 0 && !std::ranges::binary_search(*values_.positions, run.position + i);
        if (rises) positions[count++] = run.position + i;
      }
      if (count > 0)
        sink_.change({count, positions.data(), zeros(),
                      reference_.base.gather(positions.data(), count, base_)});
    });
  }

  void put_among_zeros() {
    const size_t size = size_of(reference_.dtype);
    tile_.for_each_run([&](const Run& run) {
      void* out = sink_.room_for(run, out_);
      std::memset(out, 0, run.count * size);
      const auto [first, end] = within(run.position, run.count);
      values_.read(first, end - first, read_.data());
      for (size_t i = first; i < end; ++i) {
        const size_t place = (*values_.positions)[i] - run.position;
        store_word(load_word(read_.data(), size, i - first), out, size, place);
      }
      sink_.put(run, out);
    });
  }

 private:
  // Which of the entry's values lie in a stretch of the tensor.
  std::pair<size_t, size_t> within(size_t position, size_t length) const {
    const Positions& all = *values_.positions;
    const auto first = std::ranges::lower_bound(all, position);
    const auto end = std::lower_bound(first, all.end(), position + length);
    return {static_cast<size_t>(first - all.begin()), static_cast<size_t>(end - all.begin())};
  }

  void make(size_t first, size_t count, const void* base, void* out) {
    const bool is_value =
        values_.is_exact || (reference_.dtype == DType::kFloat32 && !reference_.base.present() &&
                             !reference_.nonnegative);
    values_.read(first, count, is_value ? out : read_.data());
    if (is_value) return;
    displace(reference_.dtype, reference_.nonnegative, base,
             static_cast<const float*>(read_.data()), 1, count, out);
  }

  const NamedValues& values_;
  const Reference& reference_;
  const Tile& tile_;
  Sink& sink_;
  Block read_;
  Block base_;
  Block out_;
};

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

void NamedValues::decode(const Reference& reference, const Tile& tile, Sink& sink) const {
  TileWriter writer(*this, reference, tile, sink);
  if (!positions) {
    writer.put_all();
  } else if (is_sparse && (reference.base.present() || !is_float(reference.dtype))) {
    writer.put_among_zeros();
  } else {
    writer.put_changes();
    if (!reference.nonnegative || !reference.base.present()) return;
    with_real(reference.dtype, [&]<class Real>(Real) { writer.raise_the_rest<Real>(); });
  }
}

NamedValues open_values(const CodecRow& codec, const Tensor& tensor, Variant variant,
                        std::shared_ptr<const Positions> positions, ByteSpan coded) {
  const bool is_sparse = codec.id == CodecId::kSparse;
  const ValueCodec& values = codec.value_codec();
  const Layout layout =
      layout_of(tensor, variant, positions ? std::optional(positions->size()) : std::nullopt);
  if (!values.has(variant)) throw_newer("a further variant of " + std::string(codec.name));
  if (positions && !is_sparse && !is_float(layout.dtype))
    throw_malformed("integers have a selection");
  if (layout.count > coded.size() || values.size(layout) != coded.size()) {
    throw_malformed("the codes have the wrong length");
  }
  return {std::move(positions),
          values.open(layout, coded.data(), coded.data() + values.side_size(layout)), !codec.lossy,
          is_sparse};
}

Positions value_positions(DType dtype, Positions elements) {
  if (value_type(dtype) == dtype) return elements;
  Positions positions;
  for (const uint64_t element : elements)
    positions.insert(positions.end(), {2 * element, (2 * element) + 1});
  return positions;
}

}  // namespace shoestring
