#include "checkpoint/heap.h"

#include <atomic>
#include <stdexcept>

#include "base/parallel.h"
#include "budget/fixed_codec.h"
#include "budget/tile_job.h"
#include "codecs/lossless/lossless.h"

namespace shoestring {
namespace {

Bytes encode_exactly(const TileJob& tile_job) {
  return lossless_codec().encode(tile_job.job->update, tile_job.tile(), 1);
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

void Heap::count_done(TensorJob& job) {
  job.entry.wave = wave_;
  job.drop_factors();
  job.drop_forecasts();
  done_ += job.entry.is_rim ? 0 : 1;
}

void Heap::write_coded(Jobs jobs) {
  for (TensorJob* job : jobs) {
    drain_payload(*job, [&](ByteSpan piece) { write(piece); });
    count_done(*job);
  }
}

void Heap::write_named(const NamedEncoder& named, Jobs all) {
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i]->head.empty()) continue;
    drain_payload(
        *all[i], [&](ByteSpan piece) { write(piece); },
        [&](uint8_t* room) { named.write(i, room, threads_); });
    count_done(*all[i]);
  }
}

void Heap::write_exactly(Jobs jobs) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  const auto is_alone = [&](size_t i) { return tiles[i].job->tiling.size() == 1; };
  const auto make = [&](size_t i) {
    if (!is_alone(i)) return encode_exactly(tiles[i]);
    code_exactly({&tiles[i].job, 1}, 1);  // A small tensor may be smaller raw.
    return Bytes();
  };
  const auto take = [&](size_t i, const Bytes& tile) {
    TensorJob& job = *tiles[i].job;
    if (is_alone(i)) {
      write_coded({&tiles[i].job, 1});
      return;
    }
    const bool is_last = tiles[i].index + 1 == job.tiling.size();
    ByteWriter length;
    if (!is_last) length.varint(tile.size());
    write(length.bytes());
    write(tile);
    job.entry.codec = CodecId::kLossless;
    job.reserved += length.bytes().size() + tile.size();
    if (is_last) count_done(job);
  };
  parallel_in_order(tiles.size(), threads_for(values_in(jobs), threads_), make, take);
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

uint64_t measure_exactly(Jobs jobs, uint64_t limit, int threads) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::atomic<uint64_t> size = 0;
  for_each_tile_job(tiles, threads, [&](size_t i) {
    if (size > limit) return;
    // The last tile has no length of its own, but the payload has one, which all tiles add to.
    const size_t tile = encode_exactly(tiles[i]).size();
    size += tile + varint_size(tile) + (tiles[i].job->tiling.size() > 1 ? 1 : 0);
  });
  return size;
}

}  // namespace shoestring
