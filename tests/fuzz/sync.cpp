// An input is a saved Sync of a small model. Its checksum is put right, and what loads is trained.
#include <vector>

#include "fuzz.h"
#include "packet/envelope.h"

namespace shoestring {
namespace {

constexpr uint64_t kValues = 300;

// The other rank says just what this one does.
Bytes echo(ByteSpan outgoing, std::span<const uint64_t> /*sent*/,
           std::span<const uint64_t> /*received*/) {
  return {outgoing.begin(), outgoing.end()};
}

void train(Sync& sync) {
  std::vector<float> values(kValues);
  const std::vector<void*> weights = {values.data()};
  for (const auto& meeting : sync.meetings()) meeting->exchange(echo);
  for (size_t step = 0; step < 4; ++step) {
    values[step] += 1;
    sync.count_step();
    while (sync.is_landing_due()) sync.land(weights);
    for (size_t turns = sync.turns_due(); turns > 0; --turns) sync.begin(weights)->exchange(echo);
  }
  while (!sync.meetings().empty()) sync.land(weights);
  sync.rejoin(0, weights);
}

}  // namespace

void fuzz(ByteSpan input) {
  Bytes saved(input.begin(), input.end());
  if (saved.size() >= kChecksumSize) seal(saved);
  Sync sync({{"w", DType::kFloat32, {kValues}}}, {});
  sync.load(saved);
  const Bytes again = sync.save();
  sync.load(again);
  require(sync.save() == again, "a Sync loads as it was saved");
  train(sync);
  const Bytes later = sync.save();
  require(is_accepted([&] { sync.load(later); }), "what a loaded Sync saves loads too");
}

}  // namespace shoestring
