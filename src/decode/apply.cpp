#include "decode/limits.h"
#include "decode/overwrite.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

// Extra state may be of any size, whatever the target holds, so the default limits apply to it.
Tensors decode_extra_state(const Decoder& decoder, const IndexedBase& target) {
  Tensors extra_state;
  double nbytes = 0;
  for (size_t i = 0; i < decoder.entries().size(); ++i) {
    const ReadEntry& entry = decoder.entries()[i];
    if (!is_extra_state(entry.tensor.name) || entry.whole_shape) continue;
    nbytes += static_cast<double>(entry.tensor.nbytes());
    check_decoded_size(nbytes, UnpackOptions().max_decoded_bytes);
    check_decoding_work({&entry, 1}, 0);
    Tensor& value = extra_state.items.emplace_back(decoder.decode_entry(i));
    if (const auto slot = target.find(value.name)) value.name = target[*slot].name;
  }
  return extra_state;
}

}  // namespace

Applied apply(ByteSpan packet, const Tensors& tensors, int threads) {
  const auto target = open_base(&tensors, threads);
  const Decoder decoder(packet, {target.get(), threads});
  Tensors extra_state = decode_extra_state(decoder, *target);
  Overwrite overwrite(decoder, *target);
  Commit commit(decoder.working_bytes(overwrite.tiles()));
  overwrite.write(commit);
  Applied applied{{}, std::move(extra_state)};
  commit.run([&] { applied.changed = overwrite.changed(); });
  return applied;
}

}  // namespace shoestring
