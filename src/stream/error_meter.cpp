#include "stream/error_meter.h"

#include <array>
#include <cmath>

#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

// Running statistics and scalars are sent well at any budget, and often change far more than the
// weights do. They would hide the weights' error.
bool is_counted(const Entry& entry) { return !entry.is_statistic() && !entry.tensor.shape.empty(); }

}  // namespace

ErrorMeter::ErrorMeter(std::span<const TensorJob> jobs, const Decoder& decoder,
                       std::span<const CodedTile> tiles)
    : jobs_(jobs), decoder_(decoder), tiles_(tiles), errors_(tiles.size()) {}

bool ErrorMeter::needs(size_t tile) const {
  const size_t index = tiles_[tile].entry;
  const ReadEntry& entry = decoder_.entries()[index];
  // An exact entry that has a residual overshoots by that.
  const bool may_differ = is_lossy(entry) || jobs_[index].update.residual.present();
  return may_differ && !entry.tied_to && is_float(entry.reference.dtype) && is_counted(entry);
}

void ErrorMeter::measure(size_t tile, const Reader& received) {
  const TensorJob& job = jobs_[tiles_[tile].entry];
  const DType dtype = job.update.reference.dtype;
  std::array<Block, 4> scratch;
  double error = 0;
  with_real(dtype, [&]<class Real>(Real) {
    tiles_[tile].tile.for_each_run([&](const Run& run) {
      const void* given = job.update.values.read(run.position, run.count, scratch[0]);
      const Real* wanted = as_real<Real>(dtype, given, run.count, scratch[1]);
      const Real* found = as_real<Real>(dtype, received(run, scratch[2]), run.count, scratch[3]);
      error = std::hypot(error, distance(wanted, found, run.count));
    });
  });
  errors_[tile] = error * std::sqrt(job.weighting.uses);
}

double ErrorMeter::relative_error() const {
  double error = 0;
  double update = 0;
  for (const double own : errors_) error = std::hypot(error, own);
  for (const TensorJob& job : jobs_) {
    if (is_counted(job.entry)) update = std::hypot(update, job.survey.length);
  }
  return error > 0 ? error / update : 0;
}

}  // namespace shoestring
