#include "stream/in_place.h"

#include "base/overlap.h"
#include "base/text.h"
#include "policy/rule.h"
#include "shoestring/error.h"
#include "shoestring/sender.h"

namespace shoestring {
namespace {

std::vector<Residual> borrow(const Tensors& sums) {
  std::vector<Residual> residuals;
  residuals.reserve(sums.items.size());
  for (const Tensor& tensor : sums.items) residuals.push_back(Residual::in_place(tensor));
  return residuals;
}

std::vector<Residual*> addresses_of(std::span<Residual> residuals) {
  std::vector<Residual*> addresses;
  for (Residual& residual : residuals) addresses.push_back(&residual);
  return addresses;
}

void check_usable(const Tensors& sums) {
  for (const Tensor& tensor : sums.items) {
    const bool is_real = tensor.dtype == DType::kFloat32 || tensor.dtype == DType::kFloat64;
    if (!is_real || tensor.positions || (tensor.size() != 0 && !Values(tensor).contiguous()))
      throw Unsupported("tensor " + quote(tensor.name) + " must be row-major float32 or float64");
  }
  for (const std::vector<size_t>& group : group_by_memory(sums.items)) {
    if (group.size() > 1)
      throw Error("tensor " + quote(sums.items[group[1]].name) + " shares memory with another");
  }
}

}  // namespace

InPlaceFeedback::InPlaceFeedback(const Tensors& sums, const PackOptions& options)
    : threads_(options.threads),
      residuals_(borrow(sums)),
      feedback_(make_jobs(sums, nullptr, options.roles, options.policy), addresses_of(residuals_),
                header_for(sums, nullptr), Budget(options).cap(sums.items), options) {}

const Bytes& InPlaceFeedback::pack() {
  feedback_.packer().write({}, resizing(packet_));
  return packet_;
}

void InPlaceFeedback::subtract(
    const std::function<void(const CodedTile&, const DecodedTile&)>& take) {
  const Decoder decoder(packet_, {.threads = threads_});
  const std::vector<CodedTile> tiles = decoder.open_tiles(SparseTiles::kNone);
  const TileObserver observer{
      [&](size_t /*tile*/) { return static_cast<bool>(take); },
      [&](size_t i, const DecodedTile& decoded) { take(tiles[i], decoded); }};
  feedback_.reserve(decoder);
  Commit commit(decoder.working_bytes(tiles));
  feedback_.update_residuals(commit, tiles, observer);
}

Bytes pack_and_subtract(const Tensors& sums, const PackOptions& options) {
  const DefaultFloatMode mode;
  check_options(options);
  const Tensors named = checked(sums);
  check_usable(named);
  check_keys(options.policy, [&] { return named.items; });
  InPlaceFeedback feedback(named, options);
  Bytes packet = feedback.pack();
  feedback.subtract();
  return packet;
}

}  // namespace shoestring
