// A value moves from its base by a whole number of strides along the sequence of representable
// numbers. That sequence is evenly spaced in each octave, so a fixed stride is a relative step.
#include "codecs/relative/relative.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/dtype.h"
#include "kernels/range_coder.h"

namespace shoestring {
namespace {

constexpr int kShiftBits = 6;

// Numbers the values of a dtype in ascending order, with both zeros at kZero.
class Ranks {
 public:
  static constexpr uint64_t kZero = uint64_t{1} << 63;

  explicit Ranks(const Reference& reference)
      : size_(size_of(reference.dtype)),
        sign_(uint64_t{1} << ((8 * size_) - 1)),
        highest_(kZero + traits(reference.dtype).format.max_bits),
        lowest_(reference.nonnegative ? kZero : kZero - (highest_ - kZero)) {}

  uint64_t load(const void* values, size_t index) const {
    const uint64_t bits = load_word(values, size_, index);
    return bits < sign_ ? kZero + bits : kZero - (bits - sign_);
  }

  void store(uint64_t rank, void* values, size_t index) const {
    store_word(rank >= kZero ? rank - kZero : sign_ + (kZero - rank), values, size_, index);
  }

  // Stops at the ends of the allowed range.
  uint64_t move(uint64_t rank, uint64_t distance, bool down) const {
    rank = down ? rank - std::min(distance, rank) : rank + std::min(distance, ~rank);
    return std::clamp(rank, lowest_, highest_);
  }

 private:
  size_t size_;
  uint64_t sign_;
  uint64_t highest_;
  uint64_t lowest_;
};

struct Models {
  NumberModel strides;
  BitModel down;
};

class Relative final : public Codec {
 public:
  Bytes encode(const Update& update, const Tile& tile, double tolerance) const override {
    // Half a stride of 2^shift is at most 2^(shift - 1 - mantissa_bits) of the value.
    const int mantissa_bits = traits(update.reference.dtype).format.mantissa_bits;
    const int shift = std::clamp(mantissa_bits + 1 + std::ilogb(tolerance), 0, mantissa_bits);
    const uint64_t half = (uint64_t{1} << shift) / 2;

    RangeEncoder out;
    out.raw(static_cast<uint64_t>(shift), kShiftBits);
    const Ranks ranks(update.reference);
    Models models;
    UpdateReader reader(update);
    bool moved = false;
    tile.for_each_run([&](const Run& run) {
      reader.read(run);
      for (size_t i = 0; i < run.count; ++i) {
        const uint64_t from = ranks.load(reader.base, i);
        const uint64_t to = ranks.load(reader.goal, i);
        const uint64_t strides = ((to < from ? from - to : to - from) + half) >> shift;
        out.number(models.strides, strides);
        if (strides != 0) out.bit(models.down, to < from);
        moved = moved || strides != 0;
      }
    });
    return moved ? out.finish() : Bytes();
  }

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    std::optional<RangeDecoder> in;
    if (!bytes.empty()) in.emplace(bytes);
    const uint64_t shift = in ? in->raw(kShiftBits) : 0;
    const Ranks ranks(reference);
    Models models;
    Block base_scratch;
    Block values;
    tile.for_each_run([&](const Run& run) {
      const void* base = reference.base.read(run.position, run.count, base_scratch);
      for (size_t i = 0; i < run.count; ++i) {
        const uint64_t strides = in ? in->number(models.strides, UINT64_MAX >> shift) : 0;
        const bool down = in && strides != 0 && in->bit(models.down);
        ranks.store(ranks.move(ranks.load(base, i), strides << shift, down), values.data(), i);
      }
      sink.put(run, values.data());
    });
    if (in) in->finish();
  }
};

}  // namespace

const Codec& relative_codec() {
  static constexpr Relative kCodec;
  return kCodec;
}

}  // namespace shoestring
