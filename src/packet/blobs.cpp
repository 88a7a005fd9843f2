#include "packet/blobs.h"

#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>
#include <numeric>

#include "base/bytes.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace shoestring {
namespace {

constexpr size_t kFrameBytes = size_t{4} << 20;

// Up to `count` bytes from `first` on.
ByteSpan clip(ByteSpan bytes, size_t first, size_t count) {
  first = std::min(first, bytes.size());
  return bytes.subspan(first, std::min(count, bytes.size() - first));
}

// What a frame may copy from: the reference at its own place, and a frame's length to either side.
ByteSpan prefix_for(ByteSpan reference, size_t frame) {
  return frame == 0 ? clip(reference, 0, 2 * kFrameBytes)
                    : clip(reference, (frame - 1) * kFrameBytes, 3 * kFrameBytes);
}

// Frames of pieces that lie apart.
class Joined {
 public:
  explicit Joined(std::span<const ByteSpan> pieces) : pieces_(pieces) {
    for (const ByteSpan piece : pieces) starts_.push_back(starts_.back() + piece.size());
  }

  size_t frames() const { return divide_up(starts_.back(), kFrameBytes); }

  // Where it lies if possible, else in `scratch`.
  ByteSpan frame(size_t index, Bytes& scratch) const {
    const size_t first = index * kFrameBytes;
    const size_t size = std::min(kFrameBytes, starts_.back() - first);
    auto i = static_cast<size_t>(std::ranges::upper_bound(starts_, first) - starts_.begin() - 1);
    for (; scratch.size() < size; ++i) {
      const ByteSpan part =
          clip(pieces_[i], first + scratch.size() - starts_[i], size - scratch.size());
      if (part.size() == size) return part;
      scratch.insert(scratch.end(), part.begin(), part.end());
    }
    return scratch;
  }

 private:
  std::span<const ByteSpan> pieces_;
  std::vector<size_t> starts_{0};
};

Bytes compress(ByteSpan bytes, ByteSpan prefix, bool uses_best_level) {
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                     ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  const auto set = [&](ZSTD_cParameter parameter, int value) {
    ZSTD_CCtx_setParameter(context.get(), parameter, value);
  };
  set(ZSTD_c_compressionLevel, uses_best_level ? 19 : 3);
  set(ZSTD_c_contentSizeFlag, 0);
  if (!prefix.empty()) {
    // The checksum tells a reader that has another reference.
    set(ZSTD_c_checksumFlag, 1);
    set(ZSTD_c_windowLog, static_cast<int>(std::bit_width(4 * kFrameBytes - 1)));
    set(ZSTD_c_enableLongDistanceMatching, uses_best_level ? 0 : 1);
    ZSTD_CCtx_refPrefix(context.get(), prefix.data(), prefix.size());
  }
  const size_t room = ZSTD_compressBound(bytes.size());
  const auto coded = allocate<uint8_t>(room);
  const size_t size = ZSTD_compress2(context.get(), coded.get(), room, bytes.data(), bytes.size());
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();  // With that much room, nothing else fails.
  return {coded.get(), coded.get() + size};
}

Bytes decompress(ByteSpan frame, ByteSpan prefix, size_t size) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                     ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_DCtx_refPrefix(context.get(), prefix.data(), prefix.size());
  // Some builds of zstd also read frames from before version 0.8, which the format does not allow.
  if (frame.size() < 4 || load<uint32_t>(frame.data()) != ZSTD_MAGICNUMBER)
    throw_malformed("a file's bytes are not a zstd frame");
  Bytes bytes(size);
  const size_t found =
      ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size());
  if (ZSTD_getErrorCode(found) == ZSTD_error_memory_allocation) throw std::bad_alloc();
  if (found != size) throw_malformed("a file's bytes do not decode to their size");
  return bytes;
}

}  // namespace

void encode_blob(std::span<const ByteSpan> pieces, ByteSpan reference, bool uses_best_level,
                 int threads, const std::function<void(ByteSpan)>& emit) {
  const Joined joined(pieces);
  const auto make = [&](size_t index) {
    Bytes scratch;
    const ByteSpan bytes = joined.frame(index, scratch);
    if (std::ranges::equal(bytes, clip(reference, index * kFrameBytes, bytes.size())))
      return Bytes();
    return compress(bytes, prefix_for(reference, index), uses_best_level);
  };
  parallel_in_order(joined.frames(), threads, make, [&](size_t /*index*/, const Bytes& frame) {
    ByteWriter length;
    length.varint(frame.size());
    emit(length.bytes());
    emit(frame);
  });
}

void decode_blob(const Blob& blob, ByteSpan reference, int threads,
                 const std::function<void(ByteSpan)>& take) {
  std::vector<ByteSpan> frames;
  for (ByteReader in(blob.frames); in.remaining() != 0;) frames.push_back(in.sized());
  if (frames.size() != (blob.size / kFrameBytes) + (blob.size % kFrameBytes != 0 ? 1 : 0)) {
    throw_malformed("a file has too few frames or too many");
  }
  const auto make = [&](size_t index) {
    const size_t size = std::min<size_t>(kFrameBytes, blob.size - (index * kFrameBytes));
    if (!frames[index].empty())
      return decompress(frames[index], prefix_for(reference, index), size);
    const ByteSpan same = clip(reference, index * kFrameBytes, size);
    if (same.size() != size) throw_malformed("a file copies bytes that its reference lacks");
    return Bytes(same.begin(), same.end());
  };
  parallel_in_order(frames.size(), threads, make,
                    [&](size_t /*index*/, const Bytes& bytes) { take(bytes); });
}

}  // namespace shoestring
