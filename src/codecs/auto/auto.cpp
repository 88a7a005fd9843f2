#include "codecs/auto/auto.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/auto/adaptive.h"
#include "codecs/auto/classes.h"
#include "codecs/auto/dense.h"
#include "codecs/auto/grid.h"
#include "codecs/auto/rice.h"
#include "codecs/auto/scale.h"

namespace shoestring {
namespace {

// A tile opens with its form plus the features it uses.
enum Form : uint8_t { kAdaptive, kRice, kDense };
constexpr size_t kFormMask = 3;
constexpr size_t kVerbatim = 4;
constexpr size_t kLowRank = 8;  // Reserved: two factors, each a grid, ahead of the tile's own.

// The adaptive form is the smallest by a few percent, but ten times slower for each nonzero.
Form choose_form(const Grid& grid, bool hurried) {
  const size_t nonzeros = grid.nonzeros();
  if (nonzeros >= std::max<size_t>(hurried ? 2048 : 16384, grid.tile.count / 8)) return kDense;
  return hurried && nonzeros >= 128 ? kRice : kAdaptive;
}

// Quantizes the tile, and returns the values that travel verbatim.
Bytes fill_grid(Grid& grid, const Update& update, double step, size_t verbatim_count) {
  const DType dtype = update.reference.dtype;
  const size_t size = size_of(dtype);
  ByteWriter verbatim;
  UpdateReader reader(update);
  Block goal_scratch;
  Block base_scratch;
  std::array<float, kBlock> raised;
  grid.tile.for_each_run([&](const Run& run) {
    reader.read(run);
    Differences steps =
        in_steps(dtype, reader.goal, reader.base, step, run.count, goal_scratch, base_scratch);
    if (run.offset < verbatim_count) {
      for (size_t i = 0; i < run.count; ++i) {
        const bool changed = load_word(reader.goal, size, i) != load_word(reader.base, size, i);
        const bool raise = changed && run.offset + i < verbatim_count;
        raised[i] = raise ? kTopLevel : (steps.to[i] - steps.from[i]) * steps.scale;
      }
      steps = {raised.data(), static_cast<const float*>(zeros()), 1};
    }
    if (!grid.fill(run, steps)) return;
    for (size_t i = 0; i < run.count; ++i) {
      if (bucket_of_token(grid.tokens[run.offset + i]) != kLastBucket) continue;
      verbatim.raw({static_cast<const uint8_t*>(reader.goal) + (i * size), size});
    }
  });
  return verbatim.take();
}

// Turns steps into values and delivers them.
class Delivery {
 public:
  Delivery(const Reference& reference, const Tile& tile, double step, ByteSpan verbatim, Sink& sink)
      : reference_(reference),
        size_(size_of(reference.dtype)),
        tile_(tile),
        step_(step),
        verbatim_(verbatim),
        sink_(sink) {}

  void put(const Run& run, const float* steps) {
    const void* base = reference_.base.read(run.position, run.count, base_scratch_);
    void* values = sink_.room_for(run, values_);
    displace(reference_.dtype, reference_.nonnegative, base, steps, step_, run.count, values);
    for (size_t i = 0; verbatim_.remaining() != 0 && i < run.count; ++i) {
      if (std::abs(steps[i]) != kVerbatimMark) continue;
      store_word(load_word(verbatim_.raw(size_).data(), size_, 0), values, size_, i);
    }
    sink_.put(run, values);
  }

  void put(const Nonzeros& nonzeros) {
    // Raising a negative base to zero changes values that have no level, and verbatim values come
    // in row-major order. Both take a pass over everything.
    if ((reference_.nonnegative && reference_.base.present()) || verbatim_.remaining() != 0) {
      const auto steps = allocate_zeros<float>(tile_.count);
      for (size_t i = 0; i < nonzeros.count; ++i) {
        const auto [row, column] = nonzeros.cells[i];
        steps[(row * tile_.width) + column] = nonzeros.steps[i];
      }
      tile_.for_each_run([&](const Run& run) { put(run, &steps[run.offset]); });
      return;
    }
    sink_.keep_base();
    for (size_t done = 0; done < nonzeros.count; done += kBlock) {
      change(&nonzeros.cells[done], &nonzeros.steps[done], std::min(kBlock, nonzeros.count - done));
    }
  }

  void finish() const { verbatim_.expect_end(); }

 private:
  void change(const Cell* cells, const float* steps, size_t count) {
    std::array<size_t, kBlock> positions;
    const Tile tile = tile_;
    for (size_t i = 0; i < count; ++i) positions[i] = tile.position(cells[i].row, cells[i].column);
    const void* base = reference_.base.gather(positions.data(), count, base_scratch_);
    displace(reference_.dtype, reference_.nonnegative, base, steps, step_, count, values_.data());
    sink_.change({count, positions.data(), values_.data(), base});
  }

  const Reference& reference_;
  size_t size_;
  const Tile& tile_;
  double step_;
  ByteReader verbatim_;
  Sink& sink_;
  Block base_scratch_;
  Block values_;
};

class Auto final : public Codec {
 public:
  Bytes encode(const Update& update, const Tile& tile, double tolerance) const override {
    return encode_auto(update, tile, tolerance, 0);
  }

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    if (bytes.empty()) {
      Delivery(reference, tile, 1, {}, sink).put(Nonzeros(0));
      return;
    }
    RangeDecoder in(bytes);
    const size_t features = in.number(SIZE_MAX);
    const size_t form = features & kFormMask;
    if (features >= kLowRank || form > kDense) throw_newer("a further stage of the auto codec");
    const Scale scale = read_scale(in);
    Delivery delivery(reference, tile, scale.step,
                      (features & kVerbatim) != 0 ? in.section() : ByteSpan(), sink);
    const Contexts contexts = read_contexts(in, tile, form == kAdaptive);

    if (form == kDense) {
      DenseReader dense(in, tile, contexts, scale.centroids);
      alignas(64) std::array<float, kBlock> steps;
      tile.for_each_run([&](const Run& run) {
        dense.read(run, steps.data());
        delivery.put(run, steps.data());
      });
      dense.finish();
    } else {
      delivery.put(
          (form == kRice ? read_rice : read_adaptive)(in, tile, contexts, scale.centroids));
    }
    delivery.finish();
    in.finish();
  }
};

}  // namespace

const Codec& auto_codec() {
  static const Auto codec;
  return codec;
}

Bytes encode_auto(const Update& update, const Tile& tile, double step, size_t verbatim_count) {
  step = std::clamp(step, std::ldexp(1.0, -kMaxStepExponent), std::ldexp(1.0, kMaxStepExponent));
  Grid grid(tile);
  Bytes verbatim = fill_grid(grid, update, step, verbatim_count);
  if (grid.nonzeros() == 0) return {};

  RangeEncoder out;
  const Form form = choose_form(grid, update.hurried);
  out.number(form | (verbatim.empty() ? 0 : kVerbatim));
  write_scale(out, step, grid);
  if (!verbatim.empty()) out.section(std::move(verbatim));
  const Contexts contexts = choose_contexts(grid);
  write_contexts(out, contexts, form == kAdaptive);
  constexpr std::array kWriters = {write_adaptive, write_rice, write_dense};
  kWriters[form](out, grid, contexts);
  return out.finish();
}

bool has_verbatim_values(ByteSpan tile) {
  return !tile.empty() && (RangeDecoder(tile).number(SIZE_MAX) & kVerbatim) != 0;
}

}  // namespace shoestring
