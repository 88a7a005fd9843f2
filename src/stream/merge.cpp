#include "stream/merge.h"

#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "base/overlap.h"
#include "codecs/lossless/lossless.h"
#include "encode/packer.h"
#include "shoestring/error.h"
#include "stream/replay.h"

namespace shoestring {

Bytes patch_between(Packets route, const IndexedBase& goal, const Extras& extras, int threads) {
  uint64_t nbytes = UnpackOptions().max_decoded_bytes;  // for extra state
  for (const Tensor& tensor : goal.tensors().items) nbytes += tensor.nbytes();
  const Replay replay(route, {}, {.max_decoded_bytes = nbytes, .threads = threads});
  const auto& [layout, start] = replay.result();
  goal.check_form(layout.is_list);
  if (layout.items.size() != goal.size()) throw WrongBase("the route is of another model");

  std::vector<CodedEntry> entries(layout.items.size());
  std::map<std::pair<const void*, Replay::Key>, size_t> firsts;
  std::vector<size_t> coded;
  for (size_t i = 0; i < entries.size(); ++i) {
    Entry& entry = entries[i].entry;
    const size_t slot = goal.match(layout.items[i]);
    entry = {.tensor = goal[slot], .slot = slot};
    const auto [first, is_new] = firsts.try_emplace({entry.tensor.data, replay.key_of(i)}, i);
    if (!is_new && is_same_view(entries[first->second].entry.tensor, entry.tensor)) {
      entry.tied_to = first->second;
      continue;
    }
    entries[i].tiles.resize(Tiling(entry.tensor.dtype, entry.tensor.shape).size());
    coded.push_back(i);
  }
  replay.for_each_tile(coded, [&](size_t i, const TileSteps& steps) {
    CodedEntry& own = entries[coded[i]];
    const Tensor& tensor = own.entry.tensor;
    const TileCopy old(tensor.dtype, steps.tile, {});
    steps.advance(old.values());
    const Update update{.reference = {value_type(tensor.dtype), old.values()},
                        .values = Values(tensor),
                        .prefers_speed = true,
                        .is_checked = true};
    own.tiles[steps.index] = lossless_codec().encode(update, steps.tile, 1);
  });

  Header header = header_for(goal.tensors(), &goal);
  header.base = {start.value_or(0), goal.id().layout};
  header.result = goal.id().fingerprint;
  header.extras = extras;
  std::vector<CodedEntry*> all;
  all.reserve(entries.size());
  for (CodedEntry& entry : entries) all.push_back(&entry);
  Bytes patch;
  write_packet(header, all, resizing(patch), [](auto /*rooms*/) {});
  return patch;
}

}  // namespace shoestring
