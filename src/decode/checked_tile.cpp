#include "decode/checked_tile.h"

#include <cstring>

#include "base/dtype.h"
#include "decode/finite.h"

namespace shoestring {
namespace {

class Checker final : public Sink {
 public:
  Checker(const ReadEntry& entry, const CodedTile& coded, Use use, ChangeArena& arena)
      : entry_(entry),
        coded_(coded),
        dtype_(entry.reference.dtype),
        adds_differences_(use == Use::kAddDifferences),
        arena_(arena) {}

  KeptChanges run() {
    const TileDecoder* quicker = coded_.decoder->without_prediction();
    has_prediction_ = quicker != nullptr;
    decode_tile(has_prediction_ ? *quicker : *coded_.decoder, coded_.bytes, entry_.reference,
                coded_.tile, *this);
    return std::move(kept_);
  }

  void put(const Run& run, const void* values) override {
    if (checks_values()) check(values, base_of(run), run.count);
  }

  void keep_base() override {
    if (!has_prediction_) {
      kept_.emplace();
    } else if (checks_values() && entry_.reference.base.present()) {
      // The prediction would move a base value that is not finite, as any other.
      coded_.tile.for_each_run([&](const Run& run) { check(zeros(), base_of(run), run.count); });
    }
  }

  void change(const Changes& changes) override {
    if (checks_values()) check(changes.values, changes.base, changes.count);
    if (!kept_) return;
    const size_t value_bytes = changes.count * size_of(dtype_);
    const Changes copy{
        changes.count,
        static_cast<const size_t*>(keep(changes.positions, changes.count * sizeof(size_t))),
        keep(changes.values, value_bytes),
        adds_differences_ ? keep(changes.base, value_bytes) : nullptr, changes.are_listed};
    if (kept_) kept_->push_back(copy);
  }

 private:
  bool checks_values() const { return adds_differences_ && is_float(dtype_); }

  void check(const void* values, const void* base, size_t count) const {
    check_finite(entry_.tensor.name, dtype_, values, base, count, /*strict=*/true);
  }

  const void* base_of(const Run& run) {
    return entry_.reference.base.read(run.position, run.count, scratch_);
  }

  // Gives up on the whole tile if the arena is full.
  const void* keep(const void* bytes, size_t nbytes) {
    uint8_t* room = arena_.take(nbytes);
    if (room != nullptr) return std::memcpy(room, bytes, nbytes);
    kept_.reset();
    return nullptr;
  }

  const ReadEntry& entry_;
  const CodedTile& coded_;
  DType dtype_;
  bool adds_differences_;
  bool has_prediction_ = false;
  ChangeArena& arena_;
  KeptChanges kept_;
  Block scratch_;
};

}  // namespace

void ChangeArena::reset(size_t nbytes) {
  used_ = 0;
  if (nbytes <= capacity_) return;
  capacity_ = 0;
  memory_ = allocate<uint8_t>(nbytes);
  capacity_ = nbytes;
}

uint8_t* ChangeArena::take(size_t nbytes) {
  nbytes = round_up(nbytes, sizeof(uint64_t));
  const size_t first = used_.fetch_add(nbytes);
  return first + nbytes <= capacity_ ? memory_.get() + first : nullptr;
}

std::vector<KeptChanges> check_tiles(const Decoder& decoder, std::span<const CodedTile> tiles,
                                     Use use, ChangeArena& arena) {
  std::vector<KeptChanges> kept(tiles.size());
  decoder.for_each_tile(tiles, [&](size_t i) {
    kept[i] = Checker(decoder.entries()[tiles[i].entry], tiles[i], use, arena).run();
  });
  return kept;
}

}  // namespace shoestring
