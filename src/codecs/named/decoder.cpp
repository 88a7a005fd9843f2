#include "codecs/named/decoder.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/named/value_codec.h"

namespace shoestring {
namespace {

struct NamedValues {
  std::shared_ptr<const Positions> positions;  // none if it has all values
  ValueReader read;
  bool is_exact;   // `read` gives values, not differences
  bool is_sparse;  // values that it does not have are zero, whatever the base
};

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

class NamedDecoder final : public TileDecoder {
 public:
  explicit NamedDecoder(NamedValues values) : values_(std::move(values)) {}

  void decode(ByteSpan /*bytes*/, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    TileWriter writer(values_, reference, tile, sink);
    if (!values_.positions) {
      writer.put_all();
    } else if (values_.is_sparse && (reference.base.present() || !is_float(reference.dtype))) {
      writer.put_among_zeros();
    } else {
      writer.put_changes();
      if (!reference.nonnegative || !reference.base.present()) return;
      with_real(reference.dtype, [&]<class Real>(Real) { writer.raise_the_rest<Real>(); });
    }
  }

  bool holds_only_differences(ByteSpan /*bytes*/) const override { return !values_.is_exact; }

 private:
  NamedValues values_;
};

}  // namespace

std::shared_ptr<const TileDecoder> open_named(const CodecRow& row, const Context& context) {
  const auto& [tensor, bytes, variant, positions] = context;
  const ValueCodec& codec = row.value_codec();
  const Layout layout =
      layout_of(tensor, variant, positions ? std::optional(positions->size()) : std::nullopt);
  if (!codec.has(variant)) throw_newer("a further variant of " + std::string(row.name));
  if (positions && !row.is_sparse && !is_float(layout.dtype))
    throw_malformed("integers have a selection");
  if (layout.count > bytes.size() || codec.size(layout) != bytes.size())
    throw_malformed("the codes have the wrong length");
  ValueReader read = codec.open(layout, bytes.data(), bytes.data() + codec.side_size(layout));
  return std::make_shared<const NamedDecoder>(
      NamedValues{positions, std::move(read), !row.is_lossy, row.is_sparse});
}

}  // namespace shoestring
