#include "codecs/auto/reconstruction.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/dtype.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

// The same nonzeros row by row.
struct ByRow : Nonzeros {
  ByRow(const Nonzeros& nonzeros, size_t rows) : Nonzeros(nonzeros.count), ends(rows + 1) {
    for (const Cell cell : std::span(nonzeros.cells.get(), count)) ++ends[cell.row + 1U];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (size_t i = 0; i < count; ++i) {
      const size_t place = ends[nonzeros.cells[i].row]++;
      cells[place] = nonzeros.cells[i];
      steps[place] = nonzeros.steps[i];
    }
  }

  std::vector<uint32_t> ends;
};

}  // namespace

Reconstruction::Reconstruction(const Reference& reference, const Prediction* prediction,
                               const Tile& tile, double step, ByteSpan verbatim, Sink& sink)
    : reference_(reference),
      size_(size_of(reference.dtype)),
      tile_(tile),
      step_(step),
      verbatim_(verbatim),
      sink_(sink),
      baseline_(reference, prediction, tile) {}

void Reconstruction::put(const Run& run, const float* steps) {
  const void* base = reference_.base.read(run.position, run.count, base_scratch_);
  const void* origin = baseline_.of(run, base, origin_scratch_.data());
  void* values = sink_.room_for(run, values_);
  displace(reference_.dtype, reference_.nonnegative, origin, steps, step_, run.count, values);
  for (size_t i = 0; verbatim_.remaining() != 0 && i < run.count; ++i) {
    if (std::abs(steps[i]) != kVerbatimMark) continue;
    store_word(load_word(verbatim_.raw(size_).data(), size_, 0), values, size_, i);
  }
  sink_.put(run, values);
}

void Reconstruction::put(const Nonzeros& nonzeros) {
  // Raising a negative base to zero changes values that have no level, and verbatim values come in
  // row-major order. Both take a pass over everything.
  if ((reference_.nonnegative && reference_.base.present()) || verbatim_.remaining() != 0) {
    put_spread_out(nonzeros);
  } else if (baseline_.has_prediction()) {
    put_over_prediction(nonzeros);
  } else {
    sink_.keep_base();
    for (size_t done = 0; done < nonzeros.count; done += kBlock) {
      change(&nonzeros.cells[done], &nonzeros.steps[done], std::min(kBlock, nonzeros.count - done));
    }
  }
}

void Reconstruction::put_spread_out(const Nonzeros& nonzeros) {
  const auto steps = allocate_zeros<float>(tile_.count);
  for (size_t i = 0; i < nonzeros.count; ++i) {
    const auto [row, column] = nonzeros.cells[i];
    steps[(row * tile_.width) + column] = nonzeros.steps[i];
  }
  tile_.for_each_run([&](const Run& run) { put(run, &steps[run.offset]); });
}

void Reconstruction::put_over_prediction(const Nonzeros& nonzeros) {
  const ByRow sorted(nonzeros, tile_.rows());
  size_t done = 0;
  tile_.for_each_run([&](const Run& run) {
    void* values = sink_.room_for(run, values_);
    baseline_.of(run, reference_.base.read(run.position, run.count, base_scratch_), values);

    const size_t count = sorted.ends[(run.offset + run.count - 1) / tile_.width] - done;
    const auto place = [&](size_t i) {
      return (sorted.cells[done + i].row * tile_.width) + sorted.cells[done + i].column -
             run.offset;
    };
    with_word(size_, [&]<class Word>(Word) {
      void* origins = origin_scratch_.data();
      void* sums = base_scratch_.data();
      for (size_t i = 0; i < count; ++i) store(load<Word>(values, place(i)), origins, i);
      displace(reference_.dtype, reference_.nonnegative, origins, &sorted.steps[done], step_, count,
               sums);
      for (size_t i = 0; i < count; ++i) store(load<Word>(sums, i), values, place(i));
    });
    done += count;
    sink_.put(run, values);
  });
}

void Reconstruction::change(const Cell* cells, const float* steps, size_t count) {
  std::array<size_t, kBlock> positions;
  const Tile tile = tile_;
  for (size_t i = 0; i < count; ++i) positions[i] = tile.position(cells[i].row, cells[i].column);
  const void* base = reference_.base.gather(positions.data(), count, base_scratch_);
  displace(reference_.dtype, reference_.nonnegative, base, steps, step_, count, values_.data());
  sink_.change({count, positions.data(), values_.data(), base});
}

}  // namespace shoestring
