// Error feedback: what a packet cannot carry is kept as a residual, and offered again with the
// next.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/commit.h"
#include "decode/decoder.h"
#include "encode/packer.h"
#include "stream/residual.h"

namespace shoestring {

// Is shown the tiles that it wants, so that they are decoded only once. `take` runs on threads, and
// runs again for a tile if it throws bad_alloc.
struct TileObserver {
  std::function<bool(size_t tile)> wants;
  std::function<void(size_t tile, const DecodedTile& decoded)> take;
};

// The error feedback for one packet. It has three steps:
//
// 1. `packer().write` packs each tensor plus its residual.
// 2. `reserve` allocates what the residuals will need.
// 3. `update_residuals` sets them to what the packet lacks. Nothing has changed until then.
//
// What it lacks is taken from the packet's own bytes, so it is true to what a receiver decodes,
// rounding included.
class Feedback {
 public:
  // `jobs` is from `make_jobs`, and there is a residual or nullptr for each. The other arguments
  // are the Packer's. A NaN or an infinity would stay in a residual for good, so this throws
  // NonFinite if a value that differs from the base is one.
  Feedback(std::vector<TensorJob> jobs, std::vector<Residual*> residuals, Header header,
           std::optional<uint64_t> cap, const PackOptions& options);

  Packer& packer() { return packer_; }

  // The decoder is of the packet that was written, and must outlive `update_residuals`.
  void reserve(const Decoder& decoder);

  // `tiles` has all of the decoder's that have a residual.
  void update_residuals(Commit& commit, std::span<const CodedTile> tiles,
                        const TileObserver& observer = {});

 private:
  // Entries are tied only if their residuals are equal, and those come to share their memory.
  const Residual* source_of(size_t entry) const;
  bool must_update(size_t entry) const;

  std::vector<Residual*> residuals_;
  Packer packer_;
  const Decoder* decoder_ = nullptr;
  std::map<size_t, Residual> copies_;  // for the entries that have no memory to themselves
};

}  // namespace shoestring
