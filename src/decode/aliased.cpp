#include "decode/aliased.h"

#include "base/dtype.h"
#include "base/overlap.h"
#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

void overwrite(const Tensors& targets, const Tensors& sources) {
  for (size_t i = 0; i < targets.items.size(); ++i) {
    const Tensor& target = targets.items[i];
    WritableValues(target).write(0, count_values(target.dtype, target.shape),
                                 sources.items[i].data);
  }
}

}  // namespace

AliasedTensors::AliasedTensors(const Decoder& decoder, std::span<const CodedTile> tiles,
                               std::span<const Tensor> targets) {
  std::vector<size_t> places(targets.size());
  for (const CodedTile& coded : tiles) {
    if (coded.index != 0) continue;
    places[coded.entry] = targets_.items.size();
    targets_.items.push_back(targets[coded.entry]);
  }
  wanted_ = allocate_tensors(targets_);
  decoder.for_each_tile(tiles, [&](size_t i) {
    tiles[i].decode_into(writable(wanted_.items[places[tiles[i].entry]]));
  });
  before_ = copy_of(targets_);
}

void AliasedTensors::write() const {
  overwrite(targets_, wanted_);
  for (size_t i = 0; i < targets_.items.size(); ++i) {
    const Tensor& wanted = wanted_.items[i];
    if (are_equal(Values(targets_.items[i]), Values(wanted),
                  count_values(wanted.dtype, wanted.shape))) {
      continue;
    }
    overwrite(targets_, before_);
    throw Error("tensor " + quote(targets_.items[i].name) +
                " shares memory to which the packet gives two different values; tie the same "
                "tensors on both ends, or use unpack");
  }
}

std::set<std::string> AliasedTensors::changed() const {
  std::set<std::string> names;
  for (size_t i = 0; i < targets_.items.size(); ++i) {
    const Tensor& target = targets_.items[i];
    const uint64_t count = count_values(target.dtype, target.shape);
    if (!are_equal(Values(before_.items[i]), Values(wanted_.items[i]), count))
      names.insert(target.name);
  }
  return names;
}

}  // namespace shoestring
