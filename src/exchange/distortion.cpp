#include "exchange/distortion.h"

#include <algorithm>
#include <cfloat>
#include <numeric>

#include "codecs/arithmetic.h"
#include "codecs/decode.h"

namespace shoestring {
namespace {

template <class Real>
double squared_error(const Part& part, double scale) {
  const Draft& draft = *part.draft;
  const DType dtype = draft.update.reference.dtype;
  const DecodedTile decoded(draft.entry.codec, part.bytes(), draft.update.reference, part.tile());
  UpdateReader reader(draft.update);
  Block goal_scratch;
  Block got_scratch;
  double sum = 0;
  part.tile().for_each_run([&](const Run& run) {
    reader.read(run);
    const Real* goal = as_real<Real>(dtype, reader.goal, run.count, goal_scratch);
    const Real* got = as_real<Real>(dtype, decoded[run], run.count, got_scratch);
    sum += std::transform_reduce(goal, goal + run.count, got, 0.0, std::plus(),
                                 [scale](double wanted, double found) {
                                   const double error = (wanted - found) * scale;
                                   return error * error;
                                 });
  });
  return sum * draft.uses;
}

}  // namespace

double peak_of(Drafts drafts) {
  double peak = DBL_MIN;
  for (const Draft* draft : drafts) peak = std::max(peak, draft->peak / draft->scale);
  return peak;
}

double squared_error(Drafts drafts, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  const double scale = 1 / peak_of(drafts);
  std::vector<double> sums(parts.size());
  for_each_part(parts, threads, [&](size_t i) {
    const Draft& draft = *parts[i].draft;
    sums[i] = with_real(draft.update.reference.dtype, [&]<class Real>(Real) {
      return squared_error<Real>(parts[i], scale / draft.scale);
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace shoestring
