#include "aggregate/staged_tile.h"

#include <array>

#include "base/dtype.h"
#include "codecs/decode.h"
#include "decode/finite.h"

namespace shoestring {
namespace {

// A tile always decodes in the same pieces, so this can pass over the `counted` that an earlier try
// got to.
class Counter final : public Sink {
 public:
  Counter(const Reference& reference, const Tile& tile, Mean& mean, size_t& counted)
      : reference_(reference), tile_(tile), mean_(mean), counted_(counted) {}

  void put(const Run& run, const void* values) override {
    if (was_counted()) return;
    mean_.add(run, values, reference_.base.read(run.position, run.count, scratch_));
  }

  void keep_base() override {
    if (is_float(reference_.dtype) || was_counted()) return;
    tile_.for_each_run([&](const Run& run) {
      const void* base = reference_.base.read(run.position, run.count, scratch_);
      mean_.add(run, base, base);
    });
  }

  void change(const Changes& changes) override {
    if (was_counted()) return;
    std::array<size_t, kBlock> positions;
    std::array<double, kBlock> amounts;
    const SparseDifferences moves{changes.count, positions.data(), amounts.data(),
                                  changes.are_listed};
    take_differences(reference_.dtype, changes, moves);
    mean_.add(moves);
  }

 private:
  bool was_counted() {
    if (seen_++ < counted_) return true;
    counted_ = seen_;
    return false;
  }

  const Reference& reference_;
  const Tile& tile_;
  Mean& mean_;
  size_t& counted_;
  size_t seen_ = 0;
  Block scratch_;
};

}  // namespace

void Stage::reset(size_t values) {
  used_ = 0;
  const size_t capacity = values / (sizeof(size_t) + sizeof(double));
  if (capacity <= capacity_) return;
  capacity_ = 0;
  positions_ = allocate<size_t>(capacity);
  amounts_ = allocate<double>(capacity);
  capacity_ = capacity;
}

SparseDifferences Stage::take(size_t count) {
  const size_t first = used_.fetch_add(count);
  if (first + count > capacity_) return {};
  return {count, &positions_[first], &amounts_[first]};
}

class StagedTile::Checker final : public Sink {
 public:
  Checker(StagedTile& tile, const ReadEntry& entry, const Tile& area, Stage& stage)
      : tile_(tile), entry_(entry), area_(area), dtype_(entry.reference.dtype), stage_(stage) {}

  void put(const Run& run, const void* values) override {
    tile_.is_kept_ = false;
    check(values, entry_.reference.base.read(run.position, run.count, scratch_), run.count);
  }

  void keep_base() override {
    tile_.is_kept_ = is_float(dtype_) && !entry_.reference.product;
    if (!entry_.reference.product || !entry_.reference.base.present()) return;
    area_.for_each_run([&](const Run& run) {
      const void* base = entry_.reference.base.read(run.position, run.count, scratch_);
      check(base, base, run.count);
    });
  }

  void change(const Changes& changes) override {
    check(changes.values, changes.base, changes.count);
    if (!tile_.is_kept_) return;
    SparseDifferences room = stage_.take(changes.count);
    room.are_listed = changes.are_listed;
    tile_.is_kept_ = room.count != 0;
    if (!tile_.is_kept_) return;
    take_differences(dtype_, changes, room);
    tile_.batches_.push_back(room);
  }

 private:
  void check(const void* values, const void* base, size_t count) const {
    if (!is_float(dtype_)) return;
    check_finite(entry_.tensor.name, dtype_, values, base, count, /*strict=*/true);
  }

  StagedTile& tile_;
  const ReadEntry& entry_;
  const Tile& area_;
  DType dtype_;
  Stage& stage_;
  Block scratch_;
};

void StagedTile::check(const ReadEntry& entry, const CodedTile& coded, Stage& stage) {
  Checker checker(*this, entry, coded.tile, stage);
  // A product is finite, and the sum is kept so, so there is no need to work it out twice.
  Reference plain = entry.reference;
  plain.product = nullptr;
  decode_tile(entry.codec, coded.bytes, plain, coded.tile, checker);
}

void StagedTile::count(const ReadEntry& entry, const CodedTile& coded, Mean& mean) {
  if (is_kept_) {
    for (const SparseDifferences& batch : batches_) mean.add(batch);
    return;
  }
  Counter counter(entry.reference, coded.tile, mean, counted_);
  decode_tile(entry.codec, coded.bytes, entry.reference, coded.tile, counter);
}

}  // namespace shoestring
