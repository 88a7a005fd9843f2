#include "codecs/auto/auto.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/auto/adaptive.h"
#include "codecs/auto/baseline.h"
#include "codecs/auto/contexts.h"
#include "codecs/auto/dense.h"
#include "codecs/auto/grid.h"
#include "codecs/auto/reconstruction.h"
#include "codecs/auto/rice.h"

namespace shoestring {
namespace {

// A tile opens with its form plus the features it uses.
enum Form : uint8_t { kAdaptive, kRice, kDense };
constexpr size_t kFormMask = 3;
constexpr size_t kVerbatim = 4;
constexpr size_t kKnownFeatures = kFormMask | kVerbatim;

// The adaptive form is the smallest by a few percent, but ten times slower for each nonzero.
Form choose_form(const Grid& grid, bool prefers_speed, bool avoids_dense) {
  const size_t nonzeros = grid.nonzeros();
  const size_t many = std::max<size_t>(prefers_speed ? 2048 : 16384, grid.tile.count / 8);
  if (nonzeros >= many && !avoids_dense) return kDense;
  return prefers_speed && nonzeros >= 128 ? kRice : kAdaptive;
}

// Quantizes the tile, and returns the values that travel verbatim.
Bytes fill_grid(Grid& grid, const Update& update, const Prediction* prediction, double step,
                size_t verbatim_count) {
  const DType dtype = update.reference.dtype;
  const size_t size = size_of(dtype);
  ByteWriter verbatim;
  UpdateReader reader(update);
  Baseline baseline(update.reference, prediction, grid.tile);
  Block origin_scratch;
  Block goal_scratch;
  Block base_scratch;
  std::array<float, kBlock> raised;
  grid.tile.for_each_run([&](const Run& run) {
    reader.read(run);
    const void* origin = baseline.of(run, reader.base, origin_scratch.data());
    Differences steps =
        in_steps(dtype, reader.goal, origin, step, run.count, goal_scratch, base_scratch);
    if (run.offset < verbatim_count) {
      for (size_t i = 0; i < run.count; ++i) {
        const bool changed = load_word(reader.goal, size, i) != load_word(origin, size, i);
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

class Auto final : public Codec {
 public:
  Bytes encode(const Update& update, const Tile& tile, double tolerance) const override {
    return encode_auto(update, nullptr, tile, tolerance);
  }

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    decode_auto(bytes, reference, nullptr, tile, sink);
  }

  bool holds_only_differences(ByteSpan bytes) const override {
    return bytes.empty() || (RangeDecoder(bytes).number(SIZE_MAX) & kVerbatim) == 0;
  }
};

}  // namespace

const Codec& auto_codec() {
  static constexpr Auto kCodec;
  return kCodec;
}

Bytes encode_auto(const Update& update, const Prediction* prediction, const Tile& tile, double step,
                  AutoOptions options) {
  step = std::clamp(step, std::ldexp(1.0, -kMaxStepExponent), std::ldexp(1.0, kMaxStepExponent));
  Grid grid(tile);
  Bytes verbatim = fill_grid(grid, update, prediction, step, options.verbatim_count);
  if (grid.nonzeros() == 0) return {};

  RangeEncoder out;
  const Form form = choose_form(grid, update.prefers_speed, options.avoids_dense_form);
  out.number(form | (verbatim.empty() ? 0 : kVerbatim));
  write_scale(out, step, grid);
  if (!verbatim.empty()) out.section(std::move(verbatim));
  const Contexts contexts = choose_contexts(grid);
  write_contexts(out, contexts, form == kAdaptive);
  constexpr std::array kWriters = {write_adaptive, write_rice, write_dense};
  kWriters[form](out, grid, contexts);
  return out.finish();
}

void decode_auto(ByteSpan bytes, const Reference& reference, const Prediction* prediction,
                 const Tile& tile, Sink& sink) {
  if (bytes.empty()) {
    Reconstruction(reference, prediction, tile, 1, {}, sink).put(Nonzeros(0));
    return;
  }
  RangeDecoder in(bytes);
  const size_t features = in.number(SIZE_MAX);
  const size_t form = features & kFormMask;
  if (features > kKnownFeatures || form > kDense) throw_newer("a further stage of the auto codec");
  const Scale scale = read_scale(in);
  Reconstruction reconstruction(reference, prediction, tile, scale.step,
                                (features & kVerbatim) != 0 ? in.section() : ByteSpan(), sink);
  const Contexts contexts = read_contexts(in, tile, form == kAdaptive);

  if (form == kDense) {
    DenseReader dense(in, tile, contexts, scale.centroids);
    alignas(64) std::array<float, kBlock> steps;
    tile.for_each_run([&](const Run& run) {
      dense.read(run, steps.data());
      reconstruction.put(run, steps.data());
    });
    dense.finish();
  } else {
    reconstruction.put(
        (form == kRice ? read_rice : read_adaptive)(in, tile, contexts, scale.centroids));
  }
  reconstruction.finish();
  in.finish();
}

}  // namespace shoestring
