#include "exchange/checkpoint/heap.h"

#include <atomic>
#include <stdexcept>

#include "base/parallel.h"
#include "codecs/lossless/lossless.h"

namespace shoestring {
namespace {

Bytes encode_exactly(const Part& part) {
  return lossless_codec().encode(part.draft->update, part.tile(), 1);
}

}  // namespace

Heap::Heap(PacketWriter write, int threads) : write_(std::move(write)), threads_(threads) {
  ByteWriter start;
  kPacketEnvelope.begin(start);
  start.byte(kCheckpointMark);
  this->write(start.bytes());
  start_ = size_;
  keep_working_space();
}

uint64_t Heap::size_with(uint64_t table) const {
  return size_ + table + sizeof(uint64_t) + kChecksumSize;
}

void Heap::write(ByteSpan bytes) {
  if (bytes.empty()) return;
  checksum_.add(bytes.data(), bytes.size());
  size_ += bytes.size();
  write_(bytes, done_);
}

void Heap::start_wave() {
  if (++wave_ > UINT8_MAX >> Entry::kWaveShift) throw std::logic_error("a heap has too many waves");
}

void Heap::count_done(Draft& draft) {
  draft.entry.wave = wave_;
  draft.drop_factors();
  draft.forecasts = std::vector<Forecast>();
  done_ += draft.entry.is_rim ? 0 : 1;
}

void Heap::write_coded(Drafts drafts) {
  for (Draft* draft : drafts) {
    drain_payload(*draft, [&](ByteSpan piece) { write(piece); });
    count_done(*draft);
  }
}

void Heap::write_named(const NamedDrafts& named, Drafts all) {
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i]->head.empty()) continue;
    drain_payload(
        *all[i], [&](ByteSpan piece) { write(piece); },
        [&](uint8_t* room) { named.write(i, room, threads_); });
    count_done(*all[i]);
  }
}

void Heap::write_exactly(Drafts drafts) {
  const std::vector<Part> parts = parts_of(drafts);
  const auto is_alone = [&](size_t i) { return parts[i].draft->tiling.size() == 1; };
  const auto make = [&](size_t i) {
    if (!is_alone(i)) return encode_exactly(parts[i]);
    code_exactly({&parts[i].draft, 1}, 1);  // A small tensor may be smaller raw.
    return Bytes();
  };
  const auto take = [&](size_t i, const Bytes& tile) {
    Draft& draft = *parts[i].draft;
    if (is_alone(i)) {
      write_coded({&parts[i].draft, 1});
      return;
    }
    const bool is_last = parts[i].index + 1 == draft.tiling.size();
    ByteWriter length;
    if (!is_last) length.varint(tile.size());
    write(length.bytes());
    write(tile);
    draft.entry.codec = CodecId::kLossless;
    draft.reserved += length.bytes().size() + tile.size();
    if (is_last) count_done(draft);
  };
  parallel_in_order(parts.size(), threads_for(values_in(drafts), threads_), make, take);
}

void Heap::close(ByteSpan table, size_t tensors) {
  done_ = tensors;
  ByteWriter end;
  end.fixed(size_ - start_);
  write(table);
  write(end.take());
  end.fixed(checksum_.digest());
  write(end.bytes());
}

uint64_t measure_exactly(Drafts drafts, uint64_t limit, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  std::atomic<uint64_t> size = 0;
  for_each_part(parts, threads, [&](size_t i) {
    if (size > limit) return;
    // The last tile has no length of its own, but the payload has one, which all tiles add to.
    const size_t tile = encode_exactly(parts[i]).size();
    size += tile + varint_size(tile) + (parts[i].draft->tiling.size() > 1 ? 1 : 0);
  });
  return size;
}

}  // namespace shoestring
