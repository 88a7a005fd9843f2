#include "aggregate/add_tile.h"

#include "base/dtype.h"

namespace shoestring {
namespace {

// A tile always decodes in the same pieces, so this can pass over those that an earlier try added.
class MeanSink final : public Sink {
 public:
  MeanSink(const CodedTile& coded, Mean& mean, size_t& pieces_added)
      : reference_(*coded.reference), tile_(coded.tile), mean_(mean), added_(pieces_added) {}

  void put(const Run& run, const void* values) override {
    if (is_new_piece()) mean_.add(run, values, base_of(run));
  }

  // A mean of floats sums differences, and one of integers sums values.
  void keep_base() override {
    if (is_float(reference_.dtype) || !is_new_piece()) return;
    tile_.for_each_run([&](const Run& run) {
      const void* base = base_of(run);
      mean_.add(run, base, base);
    });
  }

  void change(const Changes& changes) override {
    if (is_new_piece()) mean_.add(changes);
  }

 private:
  const void* base_of(const Run& run) {
    return reference_.base.read(run.position, run.count, scratch_);
  }

  bool is_new_piece() {
    if (seen_++ < added_) return false;
    added_ = seen_;
    return true;
  }

  const Reference& reference_;
  const Tile& tile_;
  Mean& mean_;
  size_t& added_;
  size_t seen_ = 0;
  Block scratch_;
};

}  // namespace

void add_tile(const CodedTile& coded, const KeptChanges& kept, Mean& mean, size_t& pieces_added) {
  MeanSink sink(coded, mean, pieces_added);
  if (!kept) {
    coded.decode(sink);
    return;
  }
  sink.keep_base();
  for (const Changes& changes : *kept) sink.change(changes);
}

}  // namespace shoestring
