#include "codecs/decode.h"

#include <cstring>

#include "base/dtype.h"
#include "codecs/logarithms.h"

namespace shoestring {
namespace {

enum class Placement : uint8_t { kInTensor, kAlone };

class MemorySink final : public Sink {
 public:
  MemorySink(const Reference& reference, const Tile& tile, Placement placement, void* memory,
             size_t first = 0)
      : base_(reference.base),
        size_(size_of(reference.dtype)),
        tile_(tile),
        alone_(placement == Placement::kAlone),
        memory_(static_cast<uint8_t*>(memory)),
        first_(first) {}

  void* room_for(const Run& run, Block& /*scratch*/) override { return place(run); }

  void put(const Run& run, const void* values) override {
    if (values != place(run)) std::memcpy(place(run), values, run.count * size_);
  }

  void keep_base() override {
    if (base_.present()) {
      tile_.for_each_run([&](const Run& run) { base_.copy(run.position, run.count, place(run)); });
    } else if (alone_) {
      std::memset(memory_, 0, tile_.count * size_);
    }
  }

  void change(const Changes& changes) override {
    with_word(size_, [&]<class Word>(Word) {
      for (size_t i = 0; i < changes.count; ++i) {
        const size_t position = changes.positions[i];
        store(load<Word>(changes.values, i), memory_,
              alone_ ? tile_.offset(position) : position - first_);
      }
    });
  }

 private:
  uint8_t* place(const Run& run) const {
    return memory_ + ((alone_ ? run.offset : run.position - first_) * size_);
  }

  const Values& base_;
  size_t size_;
  Tile tile_;
  bool alone_;
  uint8_t* memory_;
  size_t first_;
};

void decode_in_domain(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                      const Tile& tile, Sink& sink) {
  const DecodedTile decoded(decoder, bytes, in_domain(reference), tile);
  Block scratch;
  tile.for_each_run([&](const Run& run) {
    if (!reference.domain.log_offset) {
      sink.put(run, decoded[run]);
      return;
    }
    void* values = sink.room_for(run, scratch);
    exponentiate(static_cast<const float*>(decoded[run]), reference.domain.offset(), run.count,
                 reference.dtype, values);
    sink.put(run, values);
  });
}

}  // namespace

void decode_tile(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                 const Tile& tile, Sink& sink) {
  if (reference.domain.is_plain()) {
    decoder.decode(bytes, reference, tile, sink);
  } else {
    decode_in_domain(decoder, bytes, reference, tile, sink);
  }
}

void decode_into(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                 const Tile& tile, void* tensor, size_t first) {
  MemorySink sink(reference, tile, Placement::kInTensor, tensor, first);
  decode_tile(decoder, bytes, reference, tile, sink);
}

DecodedTile::DecodedTile(const TileDecoder& decoder, ByteSpan bytes, const Reference& reference,
                         const Tile& tile)
    : size_(size_of(reference.dtype)), values_(allocate<uint8_t>(tile.count * size_)) {
  MemorySink sink(reference, tile, Placement::kAlone, values_.get());
  decode_tile(decoder, bytes, reference, tile, sink);
}

}  // namespace shoestring
