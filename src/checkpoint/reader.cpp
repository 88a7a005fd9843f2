#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/parallel.h"
#include "base/resizing.h"
#include "decode/inspect.h"
#include "decode/limits.h"
#include "decode/unpack.h"
#include "shoestring/checkpoint.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Factors and indices are decoded for about this many values at a time.
constexpr uint64_t kValuesOpen = uint64_t{1} << 26;
// Tiles that lie side by side are decoded together up to this size, so that their bytes come in one
// piece. Those of a wider tensor come a row at a time.
constexpr size_t kMostBandBytes = size_t{32} << 20;

// A manifest refers to the tensors as the sender had them.
Names names_for(const Packet& packet) {
  const bool is_described = packet.header.is_in_checkpoint || !packet.header.manifest.empty();
  return is_described ? Names::kSenders : Names::kReceivers;
}

Decoder open_part(Packet packet, const Tensors* base, int threads) {
  const Names names = names_for(packet);
  return {std::move(packet), {base, threads, names}};
}

// An entry, and where its bytes lie in a tensor that was asked for.
struct Wanted {
  size_t entry;
  size_t request;
  uint64_t offset;
};

void deliver(const ReadEntry& entry, const Wanted& wanted, std::span<const CodedTile> tiles,
             const CheckpointReader::PieceTaker& take) {
  const size_t size = size_of(entry.reference.dtype);
  const auto give = [&](size_t position, const void* values, size_t count) {
    take(wanted.request, wanted.offset + (position * size),
         {static_cast<const uint8_t*>(values), count * size});
  };
  const Tile& first = tiles[0].tile;
  if (tiles.size() == 1 && first.width != first.stride) {
    const DecodedTile decoded = tiles[0].decode();
    first.for_each_run([&](const Run& run) { give(run.position, decoded[run], run.count); });
    return;
  }
  const size_t count = values_in(tiles);
  const auto band = allocate<uint8_t>(count * size);
  if (!entry.reference.base.present()) std::memset(band.get(), 0, count * size);
  for (const CodedTile& coded : tiles) coded.decode_into(band.get(), first.first);
  give(first.first, band.get(), count);
}

void deliver_all(const Decoder& decoder, std::span<const Wanted> all,
                 const CheckpointReader::PieceTaker& take) {
  const Packet& packet = decoder.packet();
  std::vector<size_t> entries(all.size());
  std::ranges::transform(all, entries.begin(), &Wanted::entry);
  const std::vector<CodedTile> opened = decoder.open_tiles(entries);
  std::span<const CodedTile> rest = opened;
  std::vector<std::pair<const Wanted*, std::span<const CodedTile>>> jobs;
  for (const Wanted& wanted : all) {
    const Tensor& tensor = packet.entries[wanted.entry].tensor;
    const Tiling tiling(tensor.dtype, tensor.shape);
    const std::span tiles = rest.first(tiling.size());
    rest = rest.subspan(tiling.size());
    const size_t strips = tiling.strips();
    const bool is_narrow =
        values_in(tiles.first(strips)) * size_of(value_type(tensor.dtype)) <= kMostBandBytes;
    const size_t together = is_narrow ? strips : 1;
    for (size_t i = 0; i < tiles.size(); i += together)
      jobs.emplace_back(&wanted, tiles.subspan(i, together));
  }
  parallel_for(jobs.size(), threads_for(values_in(opened), decoder.threads()), [&](size_t i) {
    const ReadEntry& entry = packet.entries[jobs[i].first->entry];
    naming(entry, [&] { deliver(entry, *jobs[i].first, jobs[i].second, take); });
  });
}

}  // namespace

struct Checkpoint::State {
  const Packet& part(CheckpointPart which) const {
    return which == CheckpointPart::kModel ? contents.model : contents.companions;
  }

  Contents contents;
  uint64_t nbytes;
};

Checkpoint::Checkpoint(ByteSpan packet)
    : state_(std::make_unique<State>(State{read_contents(packet), packet.size()})) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

ByteSpan Checkpoint::manifest() const { return state_->contents.model.header.manifest; }

bool Checkpoint::is_list() const { return state_->contents.model.header.is_list; }

PacketInfo Checkpoint::inspect(CheckpointPart part, const Tensors* base, int threads) const {
  return describe_packet(state_->part(part), state_->nbytes, base, names_for(state_->part(part)),
                         threads);
}

std::vector<uint64_t> Checkpoint::blob_sizes() const {
  std::vector<uint64_t> sizes(state_->contents.blobs.size());
  std::ranges::transform(state_->contents.blobs, sizes.begin(), &Blob::size);
  return sizes;
}

void Checkpoint::read_blob(size_t index, ByteSpan reference,
                           const std::function<void(ByteSpan)>& take, int threads) const {
  check_threads(threads);
  if (index >= state_->contents.blobs.size()) {
    throw Error("the packet has no blob number " + std::to_string(index));
  }
  decode_blob(state_->contents.blobs[index], reference, threads, take);
}

struct CheckpointReader::State {
  State(Packet read, const Tensors* base, const UnpackOptions& options)
      : decoder(open_part(std::move(read), base, options.threads)) {
    const Packet& packet = decoder.packet();
    check_limits(packet, SparseTiles::kDense, options.max_decoded_bytes);
    for (size_t i = 0; i < packet.entries.size(); ++i) {
      if (!packet.entries[i].is_rim) starts.push_back(i);
    }
  }

  size_t entry_of(size_t index) const {
    if (index < starts.size()) return starts[index];
    throw Error("the packet has no tensor number " + std::to_string(index));
  }

  Decoder decoder;
  std::vector<size_t> starts;  // each tensor's first entry
};

CheckpointReader::CheckpointReader(ByteSpan packet, const Tensors* base,
                                   const UnpackOptions& options)
    : state_(std::make_unique<State>(read_packet(packet), base, options)) {}
CheckpointReader::CheckpointReader(const Checkpoint& checkpoint, CheckpointPart part,
                                   const Tensors* base, const UnpackOptions& options)
    : state_(std::make_unique<State>(checkpoint.state_->part(part), base, options)) {}
CheckpointReader::CheckpointReader(CheckpointReader&&) noexcept = default;
CheckpointReader& CheckpointReader::operator=(CheckpointReader&&) noexcept = default;
CheckpointReader::~CheckpointReader() = default;

ByteSpan CheckpointReader::manifest() const { return state_->decoder.header().manifest; }

Tensors CheckpointReader::layouts() const {
  Tensors tensors{.is_list = state_->decoder.header().is_list};
  for (const size_t entry : state_->starts)
    tensors.items.push_back(state_->decoder.entries()[entry].whole());
  return tensors;
}

Tensor CheckpointReader::read(size_t index) const {
  return decode_tensor(state_->decoder, state_->entry_of(index));
}

void CheckpointReader::read_in_pieces(std::span<const size_t> indices,
                                      const PieceTaker& take) const {
  const Packet& packet = state_->decoder.packet();
  keep_working_space();
  std::vector<Wanted> wanted;
  uint64_t values = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const size_t first = state_->entry_of(indices[i]);
    const ReadEntry& entry = packet.entries[first];
    const Tensor whole = entry.whole();
    if (is_prefix(entry.tensor.shape, whole.shape)) {
      wanted.push_back({first, i, 0});
      if (whole.shape != entry.tensor.shape && whole.size() != 0)
        wanted.push_back({first + 1, i, entry.tensor.nbytes()});
      values += whole.size();
    } else {
      const Tensor joined = decode_tensor(state_->decoder, first);
      take(i, 0, {writable(joined), joined.nbytes()});
    }
    if (values < kValuesOpen && i + 1 < indices.size()) continue;
    deliver_all(state_->decoder, wanted, take);
    values = 0;
    wanted.clear();
  }
}

}  // namespace shoestring
