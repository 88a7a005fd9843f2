#include "exchange/survey.h"

#include <cstring>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/baseline.h"
#include "codecs/lossless.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

struct Findings {
  Scan scan;
  bool changed = false;
  double lossless_floor = 0;
};

// Looks at the differences of a floating-point tile, run by run.
template <class Real>
class Sampler {
 public:
  Sampler(DType dtype, const Tile& tile, bool for_budget)
      : dtype_(dtype), stride_(Forecast::stride(tile)), next_(for_budget ? 0 : tile.count) {
    bins.resize(for_budget ? divide_up(tile.count, stride_) : 0);
  }

  Scan look(const UpdateReader& reader, const Run& run) {
    const Real* base = as_real<Real>(dtype_, reader.base, run.count, base_scratch_);
    const Real* goal = as_real<Real>(dtype_, reader.values, run.count, goal_scratch_);
    Scan found = scan(goal, base, run.count);
    if (reader.goal != reader.values) {
      goal = as_real<Real>(dtype_, reader.goal, run.count, goal_scratch_);
      found.peak = scan(goal, base, run.count).peak;
    }
    uint16_t* bin = bins.data() + (next_ / stride_);
    size_t i = next_ - run.offset;
    for (; i < run.count; i += stride_) *bin++ = Histogram::bin_of(goal[i] - base[i]);
    next_ = run.offset + i;
    return found;
  }

  std::vector<uint16_t> bins;

 private:
  DType dtype_;
  size_t stride_;
  size_t next_;
  Block base_scratch_;
  Block goal_scratch_;
};

template <class Real>
Findings survey_part(const Part& part, bool for_budget) {
  const Update& update = part.draft->update;
  const DType dtype = update.reference.dtype;
  const Tile tile = part.tile();
  for_budget = for_budget && is_float(dtype);

  Findings found;
  Sampler<Real> sampler(dtype, tile, for_budget);
  UpdateReader reader(update);
  const auto differs = [&](const void* values, const Run& run) {
    return std::memcmp(values, reader.base, run.count * size_of(dtype)) != 0;
  };
  tile.for_each_run([&](const Run& run) {
    if (found.changed && !is_float(dtype)) return;
    reader.read(run);
    if (is_float(dtype)) found.scan.merge(sampler.look(reader, run));
    found.changed = found.changed || differs(reader.goal, run) || differs(reader.values, run);
  });
  if (for_budget && found.changed && found.scan.finite) {
    part.draft->forecasts[part.index] = {tile, size_of(dtype), sampler.bins, found.scan.peak};
    found.lossless_floor = lossless_floor(update, tile);
  }
  return found;
}

template <class Real>
Forecast forecast_remainder(const Part& part) {
  const Update& update = part.draft->update;
  const Tile tile = part.tile();
  Sampler<Real> sampler(update.reference.dtype, tile, /*for_budget=*/true);
  UpdateReader reader(update);
  Baseline baseline(update.reference, tile);
  Block origin;
  Scan found;
  tile.for_each_run([&](const Run& run) {
    reader.read(run);
    reader.values = reader.goal;
    reader.base = baseline.of(run, reader.base, origin.data());
    found.merge(sampler.look(reader, run));
  });
  return {tile, size_of(update.reference.dtype), sampler.bins, found.peak};
}

}  // namespace

void survey(Drafts drafts, bool for_budget, int threads) {
  for (Draft* draft : drafts) draft->forecasts.resize(for_budget ? draft->tiling.size() : 0);
  const std::vector<Part> parts = parts_of(drafts);
  std::vector<Findings> findings(parts.size());
  for_each_part(parts, threads, [&](size_t i) {
    findings[i] = with_real(parts[i].draft->update.reference.dtype, [&]<class Real>(Real) {
      return survey_part<Real>(parts[i], for_budget);
    });
  });

  auto found = findings.begin();
  for (Draft* draft : drafts) {
    Scan whole;
    for (size_t left = draft->tiling.size(); left > 0; --left, ++found) {
      whole.merge(found->scan);
      draft->changed = draft->changed || found->changed;
      draft->lossless_floor += found->lossless_floor;
    }
    Reference& reference = draft->update.reference;
    draft->peak = whole.peak;
    draft->update.finite = whole.finite;
    reference.nonnegative =
        is_float(reference.dtype) && whole.finite && !whole.negative && !draft->was_signed;
    draft->entry.nonnegative = reference.nonnegative;
  }
}

void survey_remainders(Drafts drafts, int threads) {
  std::vector<Part> parts = parts_of(drafts);
  std::erase_if(parts, [](const Part& part) { return !part.draft->update.reference.product; });
  for (const Part& part : parts) part.draft->remainders.resize(part.draft->tiling.size());
  for_each_part(parts, threads, [&](size_t i) {
    const Part& part = parts[i];
    part.draft->remainders[part.index] =
        with_real(part.draft->update.reference.dtype,
                  [&]<class Real>(Real) { return forecast_remainder<Real>(part); });
  });
}

}  // namespace shoestring
